"""One of two ranks that train on the same prompt. Run by test_training.py."""

import datetime
import sys
from pathlib import Path

from tests.trl.trainers import make_trainer, torch, train_soundly, weights
from tokensampler.trl import attach


def main(folder, rank):
    torch.distributed.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(minutes=5),
    )
    trainer = make_trainer(folder, top_p=0.9, num_generations=8, ddp_backend="gloo")
    attach(trainer)
    train_soundly(trainer)
    torch.save((trainer.rollouts, weights(trainer)), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
