# Reads Lexome's output files, and fits a regression. docs/languages.md has the commands that create the files.
# Usage: Rscript read_results.R CHECKPOINT WEIGHTS_CSV MEASURES_CSV [RESPONSE_COLUMN]
library(ncdf4)

read_labels <- function(checkpoint, dimension_name) {
  labels <- as.vector(checkpoint$dim[[dimension_name]]$vals)
  Encoding(labels) <- "UTF-8"
  labels
}

# Returns W, with a row for each outcome and a column for each cue.
read_checkpoint <- function(path) {
  checkpoint <- nc_open(path)
  on.exit(nc_close(checkpoint))
  # R's arrays are column-major, so ncdf4 reverses the file's dimensions.
  weights <- t(ncvar_get(checkpoint, "W", collapse_degen = FALSE))
  dimnames(weights) <- list(read_labels(checkpoint, "outcomes"), read_labels(checkpoint, "cues"))
  weights
}

# Reads every column as text. By default, read.csv renames the cue #do to X.do, treats the word NA as a missing value,
# and parses 007 as 7.
read_table <- function(path) {
  read.csv(path, check.names = FALSE, na.strings = "", colClasses = "character", encoding = "UTF-8")
}

# Lexome prefixes ' to a label that a spreadsheet would interpret as a formula.
unescape_labels <- function(labels) sub("^'([-=+@\t\r])", "\\1", labels)

read_weights <- function(path) {
  table <- read_table(path)
  values <- as.numeric(as.matrix(table[-1]))
  matrix(values, nrow(table), dimnames = list(unescape_labels(table[[1]]), unescape_labels(names(table)[-1])))
}

read_measures <- function(path) {
  table <- read_table(path)
  is_label_column <- tolower(names(table)) %in% c("word", "text", "cues", "outcome", "outcomes")
  table[is_label_column] <- lapply(table[is_label_column], unescape_labels)
  table[!is_label_column] <- lapply(table[!is_label_column], type.convert, as.is = TRUE)
  table
}

arguments <- commandArgs(trailingOnly = TRUE)
if (!length(arguments) %in% 3:4) {
  stop("usage: Rscript read_results.R CHECKPOINT WEIGHTS_CSV MEASURES_CSV [RESPONSE_COLUMN]", call. = FALSE)
}

weights <- read_checkpoint(arguments[1])
cat("W has", nrow(weights), "outcomes and", ncol(weights), "cues\n")
csv_weights <- read_weights(arguments[2])
stopifnot("WEIGHTS_CSV and CHECKPOINT differ" = isTRUE(all.equal(csv_weights, weights, tolerance = 1e-6)))
cat("The cues with the largest weights to", rownames(weights)[1], "\n")
print(round(head(sort(weights[1, ], decreasing = TRUE), 5), 3))

measures <- read_measures(arguments[3])
response_column <- if (length(arguments) == 4) arguments[4] else "rt"
if (!is.numeric(measures[[response_column]])) {
  stop("MEASURES_CSV has no numeric column named ", response_column, call. = FALSE)
}
print(summary(lm(log(measures[[response_column]]) ~ activation + prior_l1, data = measures)))
