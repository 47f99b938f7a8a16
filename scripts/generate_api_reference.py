"""Generate docs/api.md from the docstrings of the public Python API.

With --check, the page is not written, and the exit status is 1 if it is out of date or a docstring is incomplete.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe

PROJECT_ROOT = Path(__file__).parents[1]
PAGE_PATH = PROJECT_ROOT / "docs/api.md"
MAX_SIGNATURE_WIDTH = 110

# For each section of the page, a module and the names that it exports.
SECTIONS = {
    "Connecting": ("lexome", "open connect Client"),
    "Models": ("lexome", "Model Space Settings"),
    "Events and files": ("lexome", "Event PAUSE read read_table with_vectors write"),
    "Threshold rules": ("lexome", "Cutoff Top Gap ExpectedRank"),
    "Results": (
        "lexome",
        "Checkpoint Classification Comparison Estimate Evaluation Evaluations ExpectedRanks Explanation Info ModelList "
        "ModelStatus Pruned Receipt Solution",
    ),
    "Errors": (
        "lexome",
        "LexomeError AbortedError AlreadyExistsError DamagedError DeadlineExceededError DivergenceError ExhaustedError "
        "InvalidInputError NotFoundError PermissionDeniedError UnauthenticatedError UnavailableError",
    ),
    "asyncio": ("lexome.aio", "open connect ClientContextManager Client Model Space"),
    "Plots": ("lexome.plots", "comparison curves intruders ranks similarity"),
    "Datasets": ("lexome.datasets", "working_example"),
    "scikit-learn": ("lexome.sklearn", "LexomeClassifier"),
    "River": ("lexome.river", "LexomeClassifier LexomeMultiLabelClassifier"),
}
# Other classes are created only by the library, so their constructors are not public.
CONSTRUCTIBLE_CLASSES = {
    "Event",
    "Cutoff",
    "Top",
    "Gap",
    "ExpectedRank",
    "LexomeClassifier",
    "LexomeMultiLabelClassifier",
}
CLASSES_WITH_INTERNAL_METHODS = {"Settings"}
TYPE_ALIAS_PATHS = [
    "lexome.packing.Labels",
    "lexome.packing.Input",
    "lexome.packing.EventLike",
    "lexome.operations.experiment_items.Items",
    "lexome_protos.rules.ScoreType",
    "lexome.operations.analysis.ScoreTypes",
    "lexome_protos.rules.ThresholdRule",
    "lexome.operations.candidate_specs.CandidateSpecs",
    "lexome.operations.model_management.FilePath",
]
INTRODUCTION = """\
<!-- Generated from the docstrings by `make api-docs`. Do not edit. -->
# Python API reference

The [Python guide](python.md) introduces the client. The examples of `Client` and `Model` assume this setup:

```python
import lexome

client = lexome.open("models")
events = [(["furry", "barks"], ["DOG"]), (["furry", "purrs"], ["CAT"])] * 50
model = client.create("animals", eta=0.1)
model.learn(events)
```"""


class ReferenceRenderer:
    """Renders the API as Markdown blocks, from the source alone, and lists incomplete docstrings in `problems`."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        loader = griffe.GriffeLoader(search_paths=[PROJECT_ROOT / "client", PROJECT_ROOT / "protos"])
        for package_name in "lexome_protos", "lexome":
            loader.load(package_name)
        self._modules = loader.modules_collection

    def render_page(self) -> str:
        contents = [f"[{title}](#{title.lower().replace(' ', '-')})" for title in [*SECTIONS, "Type aliases"]]
        blocks = [INTRODUCTION, "Sections: " + ", ".join(contents) + "."]
        listed_paths = set()
        for title, (module_path, names) in SECTIONS.items():
            blocks.append(f"## {title}")
            for name in names.split():
                listed_paths.add(f"{module_path}.{name}")
                blocks += self._render_export(f"{module_path}.{name}")
        for module_path in "lexome", "lexome.aio":
            exported_paths = {f"{module_path}.{name}" for name in self._modules[module_path].exports}
            self.problems += [f"{path} is not in SECTIONS" for path in sorted(exported_paths - listed_paths)]
        aliases = [self._modules[path] for path in TYPE_ALIAS_PATHS]
        rows = [(f"`{alias.name}`", format_type(alias.value)) for alias in aliases]
        blocks += ["## Type aliases", format_table(["Name", "Definition"], rows)]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _render_export(self, path: str) -> Iterator[str]:
        definition = self._modules[path]
        yield f"### `{path}`"
        if path in ("lexome.aio.open", "lexome.aio.connect"):
            sync_link = format_link(path.replace(".aio", ""))
            yield f"It has the parameters and errors of {sync_link}, and returns a `ClientContextManager`."
        elif definition.is_function:
            yield from self._render_callable(path, definition, definition)
        elif definition.is_class:
            yield from self._render_class(path, definition)
        else:
            yield from self._render_docstring(path, definition, {})

    def _render_class(self, path: str, definition: Any) -> Iterator[str]:
        if definition.name in CONSTRUCTIBLE_CLASSES:
            yield from self._render_callable(path, definition, definition.all_members.get("__init__"))
        else:
            fields = definition.parameters if "dataclass" in definition.labels else []
            attributes = {name: member for name, member in definition.members.items() if member.is_attribute}
            self._check_documented(path, definition, [field.name for field in fields if field.name != "self"])
            yield from self._render_docstring(path, definition, attributes)
        yield from self._render_members(path, definition)

    def _render_members(self, path: str, definition: Any) -> Iterator[str]:
        """Render the public methods and properties of a class."""
        if definition.name in CLASSES_WITH_INTERNAL_METHODS:
            return
        members = {name: member for name, member in definition.all_members.items() if not name.startswith("_")}
        if path.startswith("lexome.aio.") and members:
            # A method without a docstring of its own has that of the synchronous method.
            links = [
                format_link(f"{definition.name}.{name}", name)
                for name, member in sorted(members.items())
                if "instance-attribute" not in member.labels or "class-attribute" in member.labels
                if not member.docstring
            ]
            yield f"These coroutines have the parameters, results and errors of the linked methods: {', '.join(links)}."
            members = {name: member for name, member in members.items() if member.docstring}
        class_name = definition.name if path.count(".") == 1 else path.removeprefix("lexome.")
        for name, member in members.items():
            if member.is_function:
                yield f"#### `{class_name}.{name}`"
                yield from self._render_callable(f"{class_name}.{name}", member, member)
            elif "property" in member.labels:
                yield f"#### `{class_name}.{name}`"
                yield from self._render_docstring(f"{class_name}.{name}", member, {})

    def _render_callable(self, path: str, documented_object: Any, function: Any) -> Iterator[str]:
        """Render the signature of `function`, which is None for a class without a constructor, and the docstring."""
        parameters = {
            parameter.name: parameter
            for parameter in (function.parameters if function else [])
            if parameter.name not in ("self", "cls")
        }
        return_type = function.returns if documented_object.is_function else None
        self._check_documented(path, documented_object, parameters)
        section_kinds = {section.kind.value for section in parse_docstring(documented_object)}
        if str(return_type) != "None" and not section_kinds & {"returns", "yields"}:
            self.problems.append(f"{path} does not document its result")
        yield f"```py\n{self._format_signature(path, parameters.values(), return_type)}\n```"
        yield from self._render_docstring(path, documented_object, parameters)

    def _check_documented(self, path: str, documented_object: Any, expected_names: Iterable[str]) -> None:
        documented_names = {
            item.name.lstrip("*")
            for section in parse_docstring(documented_object)
            if section.kind.value in ("parameters", "attributes")
            for item in section.value
        }
        self.problems += [
            f"{path} does not document `{name}`" for name in expected_names if name not in documented_names
        ]

    def _format_signature(self, path: str, parameters: Iterable[Any], return_type: Any) -> str:
        parts: list[str] = []
        for parameter in parameters:
            if parameter.kind is griffe.ParameterKind.var_positional:
                parts.append(f"*{parameter.name}")
            elif parameter.kind is griffe.ParameterKind.var_keyword:
                parts.append(f"**{parameter.name}")
            else:
                if parameter.kind is griffe.ParameterKind.keyword_only and not any(part[0] == "*" for part in parts):
                    parts.append("*")
                default = "" if parameter.default is None else f"={self._resolve_constant(parameter.default)}"
                parts.append(parameter.name + default)
        result = "" if return_type is None else f" -> {return_type}"
        signature = f"{path}({', '.join(parts)}){result}"
        if len(signature) > MAX_SIGNATURE_WIDTH:
            return f"{path}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"
        return signature

    def _resolve_constant(self, expression: Any) -> str:
        """Return the source of a default value, with the name of a constant replaced by its definition."""
        while isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
            expression = self._modules[expression.canonical_path].value
        return str(expression)

    def _render_docstring(self, path: str, documented_object: Any, typed_members: dict[str, Any]) -> Iterator[str]:
        """Render each section. `typed_members` are the parameters or attributes that supply the tables' types."""
        if not documented_object.docstring:
            self.problems.append(f"{path} has no docstring")
        for section in parse_docstring(documented_object):
            match section.kind.value:
                case "text":
                    yield section.value
                case "parameters" | "other parameters" | "attributes":
                    heading = {"parameters": "Parameter", "attributes": "Attribute"}.get(section.kind.value, "Keyword")
                    rows = []
                    for item in section.value:
                        annotation = getattr(typed_members.get(item.name.lstrip("*")), "annotation", None)
                        rows.append((f"`{item.name}`", format_type(annotation), item.description))
                    yield format_table([heading, "Type", "Description"], rows)
                case "returns" | "yields":
                    yield f"**{section.kind.value.title()}:** {section.value[0].description}"
                case "raises":
                    yield format_table(
                        ["Error", "Cause"], [(f"`{item.annotation}`", item.description) for item in section.value]
                    )
                case "examples":
                    for kind, text in section.value:
                        yield f"```pycon\n{text}\n```" if kind.value == "examples" else text
                case _:
                    self.problems.append(f"{path} has a docstring section that the page does not support")


def parse_docstring(documented_object: Any) -> list[Any]:
    if not documented_object.docstring:
        return []
    return griffe.parse_google(documented_object.docstring, warnings=False, returns_multiple_items=False)


def format_type(annotation: Any) -> str:
    return "" if annotation is None else "`" + str(annotation).strip("'") + "`"


def format_link(heading: str, text: str | None = None) -> str:
    return f"[`{text or heading}`](#{heading.lower().replace('.', '')})"


def format_table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a Markdown table without the columns that are empty in every row."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    lines = [
        " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in zip(*columns, strict=True)
    ]
    lines.insert(1, " | ".join(["---"] * len(columns)))
    return "\n".join(f"| {line} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="verify the page instead of writing it")
    arguments = parser.parse_args()
    renderer = ReferenceRenderer()
    page = renderer.render_page()
    if not arguments.check:
        PAGE_PATH.write_text(page, encoding="utf-8")
    elif PAGE_PATH.read_text(encoding="utf-8") != page:
        renderer.problems.append("docs/api.md is out of date: run `make api-docs`")
    if renderer.problems:
        sys.exit("\n".join(renderer.problems))


if __name__ == "__main__":
    main()
