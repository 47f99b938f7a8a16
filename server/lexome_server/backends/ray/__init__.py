"""The backend that keeps the weights in Ray actors."""
