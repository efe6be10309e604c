"""Fine-tune Llama vision models at any tile size. The same command on the same folder resumes.

torchrun --standalone --nproc-per-node 2 recipes/finetune.py \\
    checkpoint.path=DIR data.path=FILE model.tile_size=672 mesh.tp=1 output_dir=OUT
"""

import argparse
import sys
from contextlib import closing

from torch.distributed.elastic.multiprocessing.errors import record

from tiletune.cli.arguments import ALL_PATHS, add_config_arguments, load_config, parse_arguments
from tiletune.config.schema import Config
from tiletune.distributed.watchdog import rescued_by
from tiletune.exiting import clean_exit
from tiletune.training.objectives.objective import open_objective
from tiletune.training.outputs.export import export
from tiletune.training.outputs.metrics import open_log
from tiletune.training.outputs.preflight import check_ending
from tiletune.training.outputs.report import summary, write_report
from tiletune.training.resume.relaunch import is_finished, record_settings
from tiletune.training.run import build_run_model, load_starting_weights, open_run
from tiletune.training.signals import catch_stop_signals, exit_when_stopped
from tiletune.training.trainer import Trainer


def finetune(config: Config) -> None:
    with exit_when_stopped(), open_run(config) as run:
        if is_finished(run):
            return
        model = build_run_model(run)
        run.display.facts(summary(run, model) | run.tuner.facts())
        with closing(Trainer(run, model)) as trainer:
            saved = trainer.checkpointer.newest()
            check_ending(run, model, saved)
            record_settings(run, saved)
            with open_log(run.folder, config, saved.logged_step) as log:
                objective = open_objective(run)
                if run.lora or not saved.step or objective.needs_starting_weights:
                    load_starting_weights(run, model)
                with catch_stop_signals(run.stop):
                    objective.prepare(model, trainer.dataloader)
                trainer.checkpointer.restore()
                with catch_stop_signals(run.stop), rescued_by(trainer.checkpointer):
                    trainer.train(objective, log)
                    write_report(run, model)
                    export(run, model, trainer.progress.step)


@record
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_config_arguments(parser)
    args = parse_arguments(parser, sys.argv[1:])
    with clean_exit():
        finetune(load_config(args, required=ALL_PATHS))


if __name__ == "__main__":
    main()
