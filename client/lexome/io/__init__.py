"""Reading and writing of event files, word lists and weight tables."""
