"""A client's own bias on the features that the last layer takes, and a pull on their mean."""

from __future__ import annotations

from typing import TYPE_CHECKING

from task.common import RefusalError, Tensor

if TYPE_CHECKING:
    import torch

    from task.training.device_model import DeviceModel


def last_linear(held: DeviceModel) -> tuple[str, str]:
    """Return the names of the last layer's weight and bias, which must be a linear one's."""
    from torch import nn

    layer = held.layout.layers[-1]
    weight, bias = (f"{layer}.{part}".lstrip(".") for part in ("weight", "bias"))
    is_linear = isinstance(held.model.get_submodule(layer), nn.Linear)
    if not is_linear or not {weight, bias} <= held.layout.positions.keys() - set(held.frozen):
        raise RefusalError(
            "a bias on the features needs a model that ends in an nn.Linear, with a bias, that "
            f"trains; its last layer is {layer or 'the model itself'}"
        )
    return weight, bias


class FeatureBias:
    """Follows the features z through one call of `Learner.fit`, and maps them to z + b.

    Each batch sets r = (1 - μ) r + μ (its mean z), from r = 0. With a `pull` (z̄, κ), the loss gains
    κ/2 · mean((r - z̄)²). Without a `bias` b, the features pass unchanged.
    """

    def __init__(
        self,
        held: DeviceModel,
        mu: float,
        bias: Tensor | None = None,
        pull: tuple[Tensor, float] | None = None,
    ) -> None:
        weight, _ = last_linear(held)
        self.layer = weight.rpartition(".")[0]
        self.parameters = {} if bias is None else {".b": held.on_device(bias).requires_grad_()}
        self._pull = pull and (held.on_device(pull[0]), pull[1])
        self._mu, self._r = mu, held.model.get_parameter(weight)[0].detach().mul(0)
        self._last_batch = self._seen = 0

    def __call__(self, z: torch.Tensor) -> torch.Tensor:
        batch_mean = z.reshape(-1, z.shape[-1]).mean(dim=0).to(self._r.dtype)
        self._r = self._r.detach().lerp(batch_mean, self._mu)
        self._last_batch, self._seen = len(z), self._seen + len(z)
        return z + self.parameters[".b"] if self.parameters else z

    def penalty(self) -> torch.Tensor | float:
        """Return what the last batch adds to the loss."""
        if not self._pull:
            return 0.0
        target, kappa = self._pull
        return (self._r - target).square().mean() * (kappa / 2)

    def mean(self) -> Tensor:
        return self._r.detach().cpu().numpy()

    def bias(self) -> Tensor:
        return self.parameters[".b"].detach().cpu().numpy()

    def samples_in_mean(self) -> int:
        """Count as if every sample in r weighed as much as one of the last batch does."""
        return min(int(self._last_batch / self._mu), self._seen)
