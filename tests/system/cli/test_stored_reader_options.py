"""Commands apply the reader options with which a model was first trained."""

from functools import partial

import pytest


def test_later_commands_use_the_options_of_the_first_learn(run_lexome, tmp_path):
    text_path = tmp_path / "book.txt"
    text_path.write_text("Dogs barked. Cats purred.\n" * 50 + "Dogs flew.")
    table_path = tmp_path / "events.csv"
    table_path.write_text("text,outcomes\ndogs flew,dog_soar\n")

    def run_on_model(*arguments, **keywords):
        return run_lexome(*arguments, "--model", "stored-by-learn", **keywords)

    run_on_model("learn", text_path, "--eta", 0.05, "--lemmas", "misspelt", expect_failure=True)
    run_on_model("learn", text_path, "--lemmas", "en", "--min-count", 3, "--unit", "window", "--window", 2)
    assert "with lemmas=en, unit=window, window=2" in run_on_model("solve", text_path).stderr
    assert set(run_on_model("weights", "--solved", "--json")["outcomes"]) == {"dog", "bark", "cat", "purr", "HAPAX"}
    assert run_on_model("evaluate", text_path, "--scores", "solved", "--json")["events"] == 203
    # In the table, "dog" occurs only once, but it is not replaced, because the model knows it.
    for source_arguments in [text_path, "--unit", "sentence"], [table_path]:
        evaluation = run_on_model("evaluate", *source_arguments, "--scores", "solved", "--per-event", "--json")
        assert (evaluation["out_of_vocabulary"], evaluation["rows"][-1]["true"]) == (0, 2)
    run_on_model("learn", "-", stdin="Birds sang.")
    assert run_on_model("weights", "--json")["outcomes"][-2:] == ["bird", "sing"]


def test_equilibrium_stores_and_uses_the_options(run_lexome, tmp_path):
    path = tmp_path / "book.txt"
    path.write_text("Dogs bark. Dogs bark. Cats bark.")

    def run_on_model(*arguments, **keywords):
        return run_lexome(*arguments, "--model", "stored-by-solve", **keywords)

    run_on_model("solve", path, "--equilibrium", "--keep-case", "--min-count", 2)
    assert run_on_model("evaluate", path, "--scores", "solved", "--json")["jaccard"] == 1
    run_on_model("solve", path, expect_failure=True)
    run_on_model("solve", path, "--equilibrium", "--lemmas", "misspelt", expect_failure=True)
    assert "min_count=2" in run_on_model("solve", path, "--equilibrium", "--ridge", 1e-9).stderr
    assert run_on_model("weights", "--solved", "--json")["outcomes"] == ["Dogs", "bark", "HAPAX"]
    run_on_model("learn", "-", stdin="Birds sing.")
    assert run_on_model("weights", "--json")["outcomes"] == ["Birds", "sing"]
    assert run_on_model("evaluate", path, "--scores", "solved", "--json")["jaccard"] == 1
    run_on_model("solve", "-", "--equilibrium", stdin="Owls hoot. Owls fly.")
    assert run_on_model("weights", "--solved", "--json")["outcomes"] == ["Birds", "sing", "Owls", "HAPAX"]
    assert "Unknown outcomes are read as HAPAX" in run_on_model("evaluate", path).stderr


@pytest.mark.parametrize("kind", ["competitive", "srn"])
def test_other_model_kinds_store_the_options(run_lexome, kind):
    run_on_text = partial(run_lexome, stdin="Dogs bark. Cats purr.")
    run_on_text("learn", "-", "--kind", kind, "--unit", "line", "--model", f"lines-{kind}")
    assert run_on_text("evaluate", "-", "--json", "--model", f"lines-{kind}")["events"] == 1
