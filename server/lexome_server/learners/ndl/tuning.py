"""The sizes and trade-offs that determine the ndl learner's speed. None changes a result beyond rounding."""

from dataclasses import dataclass

from lexome_server.numerics.simd import VECTOR_WIDTH, round_up_to_vector_width

# A matrix product with fewer rows is limited by memory bandwidth, and takes as long as one with this many.
_MIN_COMPUTE_BOUND_ROWS = 20
_MAX_OUTCOMES_FOR_HALF_RANK = 1024
# Limits on events × outcomes in one commit.
_MAX_COMMIT_ELEMENTS = 250_000_000
_MAX_COMMIT_ELEMENTS_WITH_QUERIES = 3_000_000
_MAX_COMMIT_ELEMENTS_WITH_QUERIES_AND_V = 500_000


@dataclass(frozen=True)
class Tuning:
    """The performance parameters of a backend.

    Attributes:
        panel_width: The outcomes in a panel. Narrower panels slow the matrix products. An odd number of vectors
            distributes the rows over the cache's sets.
        max_update_rank: The pending events in one low-rank update. More do not speed up the products, and each pending
            event slows queries.
        max_interleaved_batch_size: The largest batch that is learned between the steps of maintenance. Larger ones
            wait, which keeps queries fast.
        min_outcomes_for_v: With fewer outcomes, D0 stays in the cache and V saves nothing.
        min_outcomes_for_low_rank: With fewer outcomes, D is updated directly (`dense_decision.py`).
        max_dense_batch_size: The events in one such direct update.
        max_commit_size: The events in one commit.
        max_deferred_entries: The capacity of the deferred event buffer. The default is 1 GB in float32.
        shard_count: The number of shards, each of which has its own workspace for a low-rank update.
    """

    panel_width: int = 63 * VECTOR_WIDTH
    max_update_rank: int = 256
    max_interleaved_batch_size: int = 32
    min_outcomes_for_v: int = 1024
    min_outcomes_for_low_rank: int = 4 * VECTOR_WIDTH
    max_dense_batch_size: int = 1024
    max_commit_size: int = 4096
    max_deferred_entries: int = 2**27
    shard_count: int = 1

    @property
    def max_pending_count(self) -> int:
        """The row capacity of A and R."""
        return self.max_update_rank + 4 * self.max_interleaved_batch_size

    def uses_dense_decision(self, outcome_count: int) -> bool:
        return round_up_to_vector_width(outcome_count) < min(self.min_outcomes_for_low_rank, self.min_outcomes_for_v)

    def get_update_rank(self, outcome_count: int) -> int:
        """Return the number of pending events at which a low-rank update is due.

        The cost of the overlaps is quadratic in that number, which is significant relative to a small D.
        """
        return self.max_update_rank if outcome_count > _MAX_OUTCOMES_FOR_HALF_RANK else -(-self.max_update_rank // 2)

    def get_commit_size(self, outcome_count: int, with_v: bool, has_recent_queries: bool) -> int:
        """Return the largest number of events for one commit.

        Long commits use the cache best, but they block queries. While there are queries, a commit is limited to about
        10 ms. With V the limit is lower, because low-rank updates then dominate the time that short commits lose.
        """
        max_elements = _MAX_COMMIT_ELEMENTS
        if has_recent_queries:
            max_elements = _MAX_COMMIT_ELEMENTS_WITH_QUERIES_AND_V if with_v else _MAX_COMMIT_ELEMENTS_WITH_QUERIES
        return max(1, min(self.max_commit_size, max_elements // max(1, outcome_count)))

    def get_panel_capacity(self, column_count: int, outcome_count: int) -> int:
        """Return the columns to allocate for a panel. Spare columns use memory, so they are an eighth of the model."""
        vector_count = (column_count + outcome_count // 8) // VECTOR_WIDTH
        if vector_count > 8:
            vector_count |= 1  # odd, for the same reason as `panel_width`
        return min(self.panel_width, vector_count * VECTOR_WIDTH)

    def count_elements(self, cue_count: int, outcome_count: int, with_d: bool, with_v: bool) -> int:
        """Return an upper bound on the elements of all matrices, including spare columns and workspaces."""
        width = round_up_to_vector_width(outcome_count)
        last_panel_width = width % self.panel_width
        last_panel_capacity = self.get_panel_capacity(last_panel_width, width) if last_panel_width else 0
        column_count = width - last_panel_width + last_panel_capacity
        element_count = column_count * cue_count * (1 + with_v)
        used_shard_count = min(self.shard_count, -(-width // self.panel_width))
        if with_d:  # D0, A, R, and each shard's copy of Aᵀ
            element_count += column_count * (width + (2 + used_shard_count) * self.max_pending_count)
        if with_v:  # each shard's spare panel of V, and its G
            workspace_width = min(column_count, self.panel_width) + self.max_pending_count
            element_count += used_shard_count * cue_count * workspace_width
        return element_count

    def is_v_worthwhile(self, cue_count: int, outcome_count: int, flops_lost_without_v: float) -> bool:
        """Return whether V should be built.

        V speeds up learning if outcome_count ≥ 2 × cue_count. Below that, it speeds up only queries and small batches,
        so it is built once `flops_lost_without_v` exceeds the cost of building it. It is never built if it would slow
        bulk learning by a factor of more than 2.5.
        """
        if outcome_count < self.min_outcomes_for_v or cue_count > 2 * outcome_count:
            return False
        return outcome_count >= 2 * cue_count or flops_lost_without_v > 2 * cue_count * outcome_count**2

    def estimate_flops_saved_by_v(self, cue_count: int, outcome_count: int, row_count: int, is_learning: bool) -> float:
        """Return the operations that V would have saved on one product of `row_count` activations with D0."""
        product_flops = 2.0 * outcome_count**2 * max(row_count, _MIN_COMPUTE_BOUND_ROWS)
        v_update_flops = 4.0 * outcome_count * cue_count * row_count if is_learning else 0
        return product_flops - v_update_flops
