"""The back ends, by name."""

from tokensampler import reference
from tokensampler.backends import cpu
from tokensampler.backends.base import Backend, Gpu, HostBackend
from tokensampler.backends.cuda.backend import CUDA as CUDA
from tokensampler.backends.metal.backend import METAL as METAL

CPU = HostBackend(cpu.run)
REFERENCE = HostBackend(reference.run)
HOSTS = {"cpu": CPU, "reference": REFERENCE}
GPUS: dict[str, Gpu] = {"metal": METAL, "cuda": CUDA}

__all__ = ["CPU", "CUDA", "GPUS", "HOSTS", "METAL", "REFERENCE", "Backend", "Gpu", "HostBackend"]
