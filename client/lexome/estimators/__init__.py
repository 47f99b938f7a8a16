"""The parts that the scikit-learn and River adapters share.

Users' pickles name `learner.Learner`, `learner.Names` and `scratch.ScratchModel`, so these classes cannot be moved or
renamed. The same applies to the attributes of the first two, and to the constructor's arguments of the third.
"""
