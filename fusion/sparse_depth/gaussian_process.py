"""The global stage: a robust Gaussian process on the residual of log depth, with a learned kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .guides import COLOR, CONTEXT_CHANNEL_COUNT, EDGE, LOG_DEPTH, LOG_ERROR, SKY, SLOPE, Guides, sample_maps, squash
from .layers import build_mlp

# One row per exponential term. The columns are x, y, log depth, color, slope and context.
INITIAL_LENGTH_SCALES = (
    (1.5, 1.0, 1.5, 10.0, 6.0, 6.0),
    (0.5, 0.4, 0.5, 4.0, 4.0, 2.0),
    (0.1, 0.1, 0.15, 0.7, 2.0, 3.0),
)
FEATURE_WIDTHS = 1, 1, 1, 3, 2, CONTEXT_CHANNEL_COUNT
INITIAL_AMPLITUDES = 0.05, 0.05, 0.02
BASIS_COUNT = 4  # of the kernel's low-rank term, which represents errors of scale, depth range and tilt
ATTRIBUTE_COUNT, STATISTIC_COUNT = 5, 6
MEDIAN_ITERATION_COUNT = 8
MIN_SQUARED_DISTANCE = 1e-3  # in length scales. It exceeds the rounding error, which the square root would amplify
# A fraction of the prior variance that is added to the noise. It bounds the condition number by 1000 per point.
JITTER = 1e-3
NEWTON_SCHULZ_ITERATION_COUNT = 24  # the base-2 logarithm of that bound for 512 points, plus 5
CERTAIN_LOG_SCALE_ERROR = 2.0  # a median residual above this is always a scale error


class Measurements(NamedTuple):
    """Measurements of one image.

    Attributes:
        positions: (N, 2) x and y, from -1 to 1 between the image's borders.
        log_depth: (N,) log metres.
        variance: (N,), the stated variance of `log_depth`.
        valid: (N,) float, 0 for padding and otherwise 1.
    """

    positions: Tensor
    log_depth: Tensor
    variance: Tensor
    valid: Tensor

    def select(self, indices: Tensor) -> Measurements:
        """Return the measurements at `indices`, (M,)."""
        return Measurements(*(values.index_select(0, indices) for values in self))


class KernelInputs(NamedTuple):
    """The representation of N positions from which the kernel is computed.

    Attributes:
        coordinates: (T, N, D), the features divided by the length scales of each of the T exponential terms.
        amplitudes: (T, N), the standard deviation of each term.
        basis: (N, BASIS_COUNT), the factors of the low-rank term.
    """

    coordinates: Tensor
    amplitudes: Tensor
    basis: Tensor

    def compute_variance(self) -> Tensor:
        """Return the (N,) prior variance."""
        return self.amplitudes.square().sum(0) + self.basis.square().sum(1)

    def compute_covariance(self, other: KernelInputs) -> Tensor:
        """Return the (N, M) covariance with the M positions of `other`."""
        covariance = self.basis @ other.basis.T
        for term in range(len(INITIAL_AMPLITUDES)):
            first, second = self.coordinates[term], other.coordinates[term]
            # One matrix product of these gives the squared distances.
            first = F.pad(torch.cat([first, first.square().sum(1, keepdim=True)], 1), (0, 1), value=1.0)
            squared_norms = second.square().sum(1, keepdim=True) + MIN_SQUARED_DISTANCE
            second = torch.cat([F.pad(-2 * second, (0, 1), value=1.0), squared_norms], 1)
            distance = (first @ second.T).clamp(min=MIN_SQUARED_DISTANCE / 10).sqrt()
            terms = (other.amplitudes[term].log() - distance).exp()
            covariance = torch.addcmul(covariance, terms, self.amplitudes[term][:, None])
        return covariance


class Posterior(NamedTuple):
    """The process, conditioned on M measurements.

    Attributes:
        statistics: (STATISTIC_COUNT,), a summary of the residuals, on which the kernel depends.
        log_scale: The scalar mean of the process.
        inputs: The kernel inputs of the measurements.
        precision: (M, M), the inverse of their covariance, with zeros for excluded measurements.
        weights: (M,), the product of `precision` and their residuals.
    """

    statistics: Tensor
    log_scale: Tensor
    inputs: KernelInputs
    precision: Tensor
    weights: Tensor


def invert_by_iteration(matrix: Tensor) -> Tensor:
    """Invert the positive definite `matrix`, (M, M), by Newton-Schulz iteration, since ONNX has no linear solver."""
    identity = torch.eye(len(matrix), device=matrix.device)
    scales = (matrix * identity).sum(1).rsqrt()
    scales = scales[:, None] * scales
    matrix = matrix * scales
    inverse = identity / matrix.abs().sum(1).amax(0)
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        inverse = 2 * inverse - inverse @ (matrix @ inverse)
    return inverse * scales


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(-1) / (weights.sum() + 1e-12)


class GaussianProcess(nn.Module):
    """Predicts the residual of log depth anywhere in an image from a few hundred measurements.

    Two pixels covary if they are close in position, predicted depth, slope, color and context, so that a measurement
    corrects its own surface. A measurement that disagrees with the others gets a large noise variance.
    """

    def __init__(self) -> None:
        super().__init__()
        self.log_length_scales = nn.Parameter(torch.tensor(INITIAL_LENGTH_SCALES).log())
        self.log_amplitudes = nn.Parameter(torch.tensor(INITIAL_AMPLITUDES).log())
        self.scale_gate = build_mlp(STATISTIC_COUNT, 16, 1)
        self.kernel_head = build_mlp(ATTRIBUTE_COUNT + STATISTIC_COUNT, 32, len(INITIAL_AMPLITUDES) + BASIS_COUNT)
        self.noise_heads = nn.ModuleList(build_mlp(ATTRIBUTE_COUNT + STATISTIC_COUNT + 4, 24, 2) for _ in range(2))

    def condition(self, guides: Guides, measurements: Measurements, is_metric: bool = True) -> Posterior:
        """Condition the process on `measurements` of the image with `guides`. `is_metric` trusts its scale."""
        samples = sample_maps(guides.maps, measurements.positions)
        included = measurements.valid * (samples[:, SKY] < 0.5)  # predicted depth in the sky is not an estimate
        residuals = (measurements.log_depth - samples[:, LOG_DEPTH]) * included
        reliability = included / (1 + measurements.variance / 0.1**2)
        median = _compute_weighted_mean(residuals, reliability)
        for _ in range(MEDIAN_ITERATION_COUNT):
            median = _compute_weighted_mean(residuals, reliability * ((residuals - median).square() + 1e-3).rsqrt())
        statistics = self._summarize_residuals(guides, measurements.positions, residuals, median, reliability)
        log_scale = median
        if is_metric:
            shrinkage = (1 - self.scale_gate(statistics)[0]).sigmoid()
            shrinkage = shrinkage * (-(median / CERTAIN_LOG_SCALE_ERROR).square().square()).exp()
            log_scale = median * (1 - shrinkage) * squash(reliability.sum(), 0.02)

        inputs, attributes = self._compute_kernel_inputs(guides, measurements.positions, statistics)
        pair_mask, identity = included[:, None] * included, torch.eye(len(included), device=included.device)
        covariance = inputs.compute_covariance(inputs) * pair_mask
        min_noise = measurements.variance + JITTER * inputs.compute_variance() + (1 - included)
        targets, deviations = (residuals - log_scale) * included, residuals - median
        for noise_head in self.noise_heads:
            noise = min_noise + self._estimate_noise(noise_head, attributes, deviations, reliability)
            matrix = covariance + identity * noise
            inverse = invert_by_iteration(matrix) if torch.compiler.is_exporting() else torch.linalg.inv(matrix)
            weights = inverse @ targets
            weights = weights + inverse @ (targets - matrix @ weights)  # iterative refinement
            deviations = weights / (inverse * identity).sum(1)  # the leave-one-out residuals
        return Posterior(statistics, log_scale, inputs, inverse * pair_mask, weights * included)

    def predict(self, guides: Guides, posterior: Posterior, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N,) mean and standard deviation of `posterior` at `positions`, (N, 2), of the image `guides`."""
        inputs, _ = self._compute_kernel_inputs(guides, positions, posterior.statistics)
        covariance, prior_variance = inputs.compute_covariance(posterior.inputs), inputs.compute_variance()
        variance = prior_variance - ((covariance @ posterior.precision) * covariance).sum(1)
        std = (variance.clamp(min=0.0) + 10 * JITTER * prior_variance).sqrt()
        return posterior.log_scale + covariance @ posterior.weights, std

    @staticmethod
    def _summarize_residuals(
        guides: Guides, positions: Tensor, residuals: Tensor, median: Tensor, reliability: Tensor
    ) -> Tensor:
        spread = _compute_weighted_mean((residuals - median).abs().clamp(max=0.5), reliability)
        offsets = positions.T - _compute_weighted_mean(positions.T, reliability)[:, None]
        summary = [
            (1 + reliability.sum()).log() / 3 - 1,
            3 * squash(median.abs(), 0.4) - 1,
            (spread / 0.08 + 0.2).log(),
            guides.maps[LOG_ERROR].mean(),
        ]
        return torch.cat([torch.stack(summary), 4 * _compute_weighted_mean(offsets.abs(), reliability) - 1])

    def _compute_kernel_inputs(
        self, guides: Guides, positions: Tensor, statistics: Tensor
    ) -> tuple[KernelInputs, Tensor]:
        """Return the kernel inputs at `positions`, and their attributes and `statistics` as inputs of the MLPs."""
        samples = sample_maps(guides.maps, positions)
        mean_log_depth = _compute_weighted_mean(guides.maps[LOG_DEPTH].flatten(), 1 - guides.maps[SKY].flatten())
        log_depth = samples[:, LOG_DEPTH] - mean_log_depth
        features = [
            positions * positions.new_tensor(guides.half_extent),
            log_depth[:, None],
            samples[:, COLOR] - 0.5,
            samples[:, SLOPE],
            sample_maps(guides.context, positions),
        ]
        inverse_scales = (-self.log_length_scales).exp()
        inverse_scales = torch.cat(
            [inverse_scales[:, index, None].expand(-1, width) for index, width in enumerate(FEATURE_WIDTHS)], 1
        )
        bounded_log_depth = 2 * squash(log_depth, 1.0)
        slope_x, slope_y = samples[:, SLOPE].unbind(1)
        attributes = torch.stack(
            [bounded_log_depth, samples[:, LOG_ERROR], 2 * samples[:, EDGE], 2 * slope_x.abs(), 2 * slope_y], 1
        )
        attributes = torch.cat([attributes, statistics.expand(len(positions), -1)], 1)
        log_gains, basis = self.kernel_head(attributes).split([len(INITIAL_AMPLITUDES), BASIS_COUNT], 1)
        log_amplitudes = self.log_amplitudes + 3 * squash(log_gains, 3.0) + 0.5 * samples[:, LOG_ERROR, None]
        x, y = positions.unbind(1)
        scale, depth_range, roll, pitch = basis.unbind(1)
        basis = 0.04 * torch.stack([1 + scale, bounded_log_depth + depth_range, x * (0.3 + roll), 0.3 * y + pitch], 1)
        return KernelInputs(torch.cat(features, 1) * inverse_scales[:, None], log_amplitudes.exp().T, basis), attributes

    @staticmethod
    def _estimate_noise(head: nn.Module, attributes: Tensor, deviations: Tensor, reliability: Tensor) -> Tensor:
        """Return the (M,) noise variance. It grows with the square of `deviations` where they are unusually large."""
        typical_deviation = _compute_weighted_mean(deviations.abs().clamp(max=0.2), reliability) + 0.01
        outlier_score = squash((deviations / typical_deviation).square(), 9.0)
        features = [
            2 * squash(deviations, 0.2),
            2 * squash(deviations.abs(), 0.2),
            2 * outlier_score,
            (typical_deviation / 0.05).log().expand_as(deviations),
        ]
        gains = (8 * squash(head(torch.cat([attributes, torch.stack(features, 1)], 1)), 4.0)).exp()
        return 0.01**2 * gains[:, 0] + deviations.square() * outlier_score.square() * gains[:, 1]
