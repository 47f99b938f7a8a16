"""The kinds delta, hebb, backprop and srn: layered networks that learn one event at a time."""
