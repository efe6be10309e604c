"""Fine-tune Llama vision models at any tile size. The same command on the same folder resumes.

torchrun --standalone --nproc-per-node 2 recipes/finetune.py \\
    checkpoint.path=DIR data.path=FILE model.tile_size=672 mesh.tp=1 output_dir=OUT
"""

import argparse
from contextlib import closing

from torch.distributed.elastic.multiprocessing.errors import record

from tiletune.config import Config
from tiletune.config_loading import add_config_arguments, load_config
from tiletune.exiting import clean_exit
from tiletune.training.building import build_model
from tiletune.training.export import export
from tiletune.training.report import summary, write_report
from tiletune.training.run import load_starting_weights, open_run
from tiletune.training.trainer import Trainer


def finetune(config: Config) -> None:
    with open_run(config) as run:
        model = build_model(config, run.target.spec, run.start.source.dtypes, run.lora, run.world)
        run.display.facts(summary(run, model))
        with closing(Trainer(run, model)) as trainer:
            if not trainer.saver.has_every_weight():
                load_starting_weights(run, model)
            trainer.train()
        export(run, model, trainer.progress.step)
        write_report(run, model)


@record
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_config_arguments(parser)
    args = parser.parse_intermixed_args()
    with clean_exit():
        finetune(load_config(args, required=("checkpoint.path", "data.path", "output_dir")))


if __name__ == "__main__":
    main()
