"""The back ends, by name."""

from tokensampler import reference
from tokensampler.backends import cpu
from tokensampler.backends.base import Backend, Gpu, HostBackend
from tokensampler.backends.metal.gpu import METAL as METAL

CPU = HostBackend(cpu.run)
REFERENCE = HostBackend(reference.run)
HOSTS = {"cpu": CPU, "reference": REFERENCE}
GPUS: dict[str, Gpu] = {"metal": METAL}

__all__ = ["CPU", "GPUS", "HOSTS", "METAL", "REFERENCE", "Backend", "Gpu", "HostBackend"]
