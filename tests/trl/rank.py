"""What each of two ranks does, which train on the same prompt."""

from tests.trl.trainers import make_trainer, train_soundly, weights
from tokensampler.trl import attach


def main(folder, rank):
    trainer = make_trainer(folder, top_p=0.9, num_generations=8, ddp_backend="gloo")
    attach(trainer)
    train_soundly(trainer)
    return trainer.rollouts, weights(trainer)
