"""Runs any command under torchrun: torchrun --nproc-per-node 2 recipes/command.py eval ..."""

from torch.distributed.elastic.multiprocessing.errors import record

from tiletune.cli import main

if __name__ == "__main__":
    record(main)()
