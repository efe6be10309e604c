"""tiletune generate: stream one answer."""

import argparse
import sys

from tiletune.cli.arguments import add_config_arguments, add_limit_argument, load_config
from tiletune.cli.launch import launch, ranks_to_start, world_size
from tiletune.errors import MAX_NEW_TOKENS, UserError, check_flag, printable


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
    config = load_config(args, required=("checkpoint.path",), infers=True)
    check_flag("--max-new-tokens", args.max_new_tokens, MAX_NEW_TOKENS)
    if not args.temperature >= 0 or not 0 < args.top_p <= 1:
        raise UserError("--temperature takes 0 or more, and --top-p above 0 and at most 1.")
    if ranks := ranks_to_start(None, default=config.mesh.tp):
        from tiletune.builder.preflight import preflight

        preflight(config, *world_size(ranks))
        launch(args.command_line, ranks)
        return

    from tiletune.inference.decoding import Sampling
    from tiletune.inference.generate import Question, stream_answer

    question = Question(args.prompt, args.image, args.system, args.max_new_tokens)
    sampling = Sampling(temperature=args.temperature, top_p=args.top_p, seed=config.train.seed)
    for piece in stream_answer(config, question, sampling):
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
