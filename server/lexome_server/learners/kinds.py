"""The list of model kinds. A new kind adds its `LearnerSpec` to `LEARNER_SPECS`.

A spec module imports its learner only when it creates one, because the import sandbox reads the specs under limits on
memory and CPU time, and must not load numba.
"""

from lexome_server.learners.competitive.spec import COMPETITIVE_SPEC
from lexome_server.learners.feedforward.spec import BACKPROP_SPEC, DELTA_SPEC, HEBB_SPEC, SRN_SPEC
from lexome_server.learners.kalman.spec import KALMAN_SPEC
from lexome_server.learners.ndl.spec import NDL_SPEC

LEARNER_SPECS = (NDL_SPEC, KALMAN_SPEC, DELTA_SPEC, HEBB_SPEC, BACKPROP_SPEC, COMPETITIVE_SPEC, SRN_SPEC)

# The matrices of all kinds by name. A checkpoint's digest covers its matrices in this order.
MATRIX_SPECS = {
    matrix.name: matrix for spec in LEARNER_SPECS for matrix_set in spec.matrix_sets for matrix in matrix_set
}
