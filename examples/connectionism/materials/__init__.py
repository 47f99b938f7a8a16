"""The stimuli, encodings and scoring functions of the studies. These modules do not use a server."""
