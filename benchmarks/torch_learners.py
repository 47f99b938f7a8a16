"""The model kinds' update rules in PyTorch, one event at a time, as baselines for model_kinds.py.

Each learner takes a model's `settings`, its `initial_matrices` (one per layer, with shape (inputs, units)), and
`is_sparse`, which selects between indexing the rows of an event's cues and dense products. Like Lexome, each learner
accumulates the squared error.
"""

from typing import NamedTuple

import torch
from torch.nn import functional


class EventTensors(NamedTuple):
    cue_ids: torch.Tensor
    cue_vector: torch.Tensor
    target_vector: torch.Tensor


class CueWeights:
    """A matrix with shape (cues, units), with sparse or dense access."""

    def __init__(self, matrix, is_sparse):
        self.matrix = matrix
        self._is_sparse = is_sparse

    def compute_net_input(self, event):
        if self._is_sparse:
            return self.matrix.index_select(0, event.cue_ids).sum(0)
        return event.cue_vector @ self.matrix

    def add_outer_product(self, event, delta, learning_rate):
        if self._is_sparse:
            self.matrix.index_add_(0, event.cue_ids, delta.expand(len(event.cue_ids), -1), alpha=learning_rate)
        else:
            self.matrix.addr_(event.cue_vector, delta, alpha=learning_rate)


class FeedforwardLearner:
    """The kinds delta, hebb, backprop and srn with at most one hidden layer, with explicit in-place updates."""

    def __init__(self, settings, initial_matrices, is_sparse):
        self.settings = settings
        self.is_logistic = settings.units == "logistic"
        self.squared_error = torch.zeros(())
        # The first layer's rows are the cues, then any context units, then any bias.
        first_layer = initial_matrices[0]
        row_count, unit_count = first_layer.shape
        context_count = unit_count if settings.kind == "srn" else 0
        cue_count = row_count - context_count - self.is_logistic
        weights = {"cues": first_layer[:cue_count]}
        if context_count:
            weights["context"] = first_layer[cue_count:-1]
            self.context = torch.full((unit_count,), 0.5)
        if self.is_logistic:
            weights["bias"] = first_layer[-1]
        if settings.hidden:
            weights["output"] = initial_matrices[1][:-1]
            weights["output_bias"] = initial_matrices[1][-1]
        self.weights = {name: tensor.clone() for name, tensor in weights.items()}
        # With momentum, gradient steps go to the velocities, which are then added to the weights.
        self._step_targets = self.weights
        if settings.momentum:
            self._step_targets = {name: torch.zeros_like(tensor) for name, tensor in self.weights.items()}
        self._cue_weights = CueWeights(self.weights["cues"], is_sparse)
        self._cue_step_target = CueWeights(self._step_targets["cues"], is_sparse)

    def get_matrices(self):
        tensors = list(self.weights.values())
        layers = [tensors[:-2], tensors[-2:]] if self.settings.hidden else [tensors]
        return [torch.vstack(layer) for layer in layers]

    def learn_event(self, event):
        settings = self.settings
        weights = self.weights
        step_targets = self._step_targets
        eta = settings.eta
        target = event.cue_vector if settings.auto else event.target_vector
        output = self._cue_weights.compute_net_input(event)
        if "context" in weights:
            output.addmv_(weights["context"].T, self.context)
        if self.is_logistic:
            output.add_(weights["bias"]).sigmoid_()
        if settings.hidden:
            hidden = output
            output = torch.addmv(weights["output_bias"], weights["output"].T, hidden).sigmoid_()
        delta = target - output
        self.squared_error += delta @ delta
        if settings.momentum:
            torch._foreach_mul_(list(step_targets.values()), settings.momentum)
        if settings.hidden:
            hidden_delta = torch.ops.aten.sigmoid_backward(weights["output"] @ delta, hidden)
            step_targets["output"].addr_(hidden, delta, alpha=eta)
            step_targets["output_bias"].add_(delta, alpha=eta)
            delta = hidden_delta
        if "context" in weights:
            step_targets["context"].addr_(self.context, delta, alpha=eta)
            self.context = hidden
        if self.is_logistic:
            step_targets["bias"].add_(delta, alpha=eta)
        self._cue_step_target.add_outer_product(event, target if settings.kind == "hebb" else delta, eta)
        if settings.momentum:
            torch._foreach_add_(list(weights.values()), list(step_targets.values()))


class AutogradLearner(FeedforwardLearner):
    """The kinds delta, backprop and srn, with autograd and `optim.SGD`."""

    def __init__(self, settings, initial_matrices, is_sparse):
        super().__init__(settings, initial_matrices, is_sparse)
        self._is_sparse = is_sparse and not settings.momentum  # momentum changes every weight
        parameters = [tensor.requires_grad_() for tensor in self.weights.values()]
        self._optimizer = torch.optim.SGD(parameters, settings.eta, settings.momentum)

    def learn_event(self, event):
        weights = self.weights
        if self._is_sparse:
            net_input = functional.embedding(event.cue_ids, weights["cues"], sparse=True).sum(0)
        else:
            net_input = event.cue_vector @ weights["cues"]
        if "context" in weights:
            net_input = net_input + self.context @ weights["context"]
        if self.is_logistic:
            net_input = net_input + weights["bias"]
        if self.settings.hidden:
            hidden = net_input.sigmoid()
            net_input = torch.addmv(weights["output_bias"], weights["output"].T, hidden)
            self.context = hidden.detach()
        if self.is_logistic:
            loss = functional.binary_cross_entropy_with_logits(net_input, event.target_vector, reduction="sum")
            output = net_input.detach().sigmoid()
        else:
            loss = functional.mse_loss(net_input, event.target_vector, reduction="sum") / 2
            output = net_input.detach()
        delta = event.target_vector - output
        self.squared_error += delta @ delta
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()


class CompetitiveLearner:
    """The kind competitive, without a conscience."""

    def __init__(self, settings, initial_matrices, is_sparse):
        self._eta = settings.eta
        self._is_sparse = is_sparse
        self.squared_error = torch.zeros(())
        self._weights = initial_matrices[0].T.contiguous()  # (units, cues)
        self._squared_norms = self._weights.square().sum(1)

    def get_matrices(self):
        return [self._weights.T]

    def learn_event(self, event):
        if self._is_sparse:
            dot_products = self._weights.index_select(1, event.cue_ids).sum(1)
        else:
            dot_products = self._weights @ event.cue_vector
        # The squared distance, less the input's squared norm, which is the same for all units.
        min_distance, winner = torch.add(self._squared_norms, dot_products, alpha=-2).min(0)
        self.squared_error += min_distance + len(event.cue_ids)
        winner_index = int(winner)
        winner_weights = self._weights[winner_index].lerp_(event.cue_vector, self._eta)
        self._squared_norms[winner_index] = winner_weights @ winner_weights


class CovarianceKalmanLearner:
    """Option 2 with the Kalman rule on the covariance itself. It is cheaper than Potter's form, but less stable."""

    def __init__(self, settings, initial_matrices, is_sparse):
        self._eta = settings.eta
        self.squared_error = torch.zeros(())
        self._cue_weights = CueWeights(initial_matrices[0].clone(), is_sparse)
        outcome_count = initial_matrices[0].shape[1]
        self._decision_matrix = torch.eye(outcome_count)
        self.covariance = settings.eta_d * torch.eye(outcome_count)

    def get_matrices(self):
        return [self._cue_weights.matrix, self._decision_matrix]

    def learn_event(self, event):
        activations = self._cue_weights.compute_net_input(event)
        delta = event.target_vector - activations
        self.squared_error += delta @ delta
        self._cue_weights.add_outer_product(event, delta, self._eta)
        activations.add_(delta, alpha=self._eta * len(event.cue_ids))
        gain_direction, gain_scale = self.update_covariance(activations)
        prediction_errors = torch.addmv(event.target_vector, self._decision_matrix.T, activations, alpha=-1)
        self._decision_matrix.addr_(gain_direction, prediction_errors, alpha=gain_scale)

    def update_covariance(self, activations):
        """Update the covariance, and return the Kalman gain as a vector and a scalar factor."""
        gain_direction = self.covariance @ activations
        gain_scale = 1 / (1 + float(activations @ gain_direction))
        self.covariance.addr_(gain_direction, gain_direction, alpha=-gain_scale)
        return gain_direction, gain_scale


class PotterKalmanLearner(CovarianceKalmanLearner):
    """Potter's form of the Kalman rule, which Lexome uses. It stores a square root of the covariance."""

    def __init__(self, settings, initial_matrices, is_sparse):
        super().__init__(settings, initial_matrices, is_sparse)
        self._covariance_sqrt = self.covariance.sqrt_()

    def update_covariance(self, activations):
        projection = activations @ self._covariance_sqrt
        gain_direction = self._covariance_sqrt @ projection
        gain_scale = 1 / (1 + float(projection @ projection))
        self._covariance_sqrt.addr_(gain_direction, projection, alpha=-gain_scale / (1 + gain_scale**0.5))
        return gain_direction, gain_scale
