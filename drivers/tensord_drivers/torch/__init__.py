"""PyTorch: exported programs and TorchScript."""

from tensord_drivers.torch.driver import TorchDriver

__all__ = ["TorchDriver"]
