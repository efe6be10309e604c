"""tiletune generate: stream one answer."""

import argparse
import sys

from tiletune.cli.arguments import add_config_arguments, add_limit_argument, config_or_launch
from tiletune.errors import UserError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="the question (default: data.prompt)")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="an image; repeat for more"
    )
    parser.add_argument("--system", metavar="TEXT", help="a system prompt (default: data.system)")
    add_limit_argument(parser)
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy"
    )
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="sample from this much probability"
    )
    parser.epilog = (
        "checkpoint.path is required: a checkpoint in any format, a run's output_dir or an "
        "adapter. mesh.tp=N splits the model over N GPUs, and train.seed seeds the sampling."
    )


def run(args: argparse.Namespace) -> None:
    if not args.temperature >= 0 or not 0 < args.top_p <= 1:
        raise UserError("--temperature takes 0 or more, and --top-p above 0 and at most 1.")
    if not (config := config_or_launch(args, required=("checkpoint.path",))):
        return

    from tiletune.inference.generate import Question, stream_answer
    from tiletune.inference.sampling import Sampling

    question = Question(args.prompt, args.image, args.system, args.max_new_tokens)
    sampling = Sampling(temperature=args.temperature, top_p=args.top_p, seed=config.train.seed)
    for piece in stream_answer(config, question, sampling):
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
