"""Under `mlx.launch`, rank 0 speaks HTTP, and every rank runs the same steps on its shard."""

import pickle

import mlx.core as mx

from tokensampler.server.jobs import Order


def rank() -> int:
    return int(mx.distributed.init().rank())


def shared(orders: list[Order]) -> list[Order]:
    """Rank 0's orders, on every rank. The others add zeros to the sums."""
    if mx.distributed.init().size() == 1:
        return orders
    data = pickle.dumps(orders) if orders else b""
    size = mx.distributed.all_sum(mx.array(len(data), mx.int64)).item()
    if not size:
        return []
    summed = mx.distributed.all_sum(mx.array(data) if data else mx.zeros(size, mx.uint8))
    mx.eval(summed)
    return orders or pickle.loads(summed)
