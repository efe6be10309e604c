"""tiletune plan: what a run will need, before any GPU is booked."""

import argparse
import json

from tiletune.autotune.hardware import GPUS
from tiletune.cli.arguments import add_config_arguments, load_config
from tiletune.errors import check_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="over all nodes")
    parser.add_argument(
        "--gpus-per-node", type=int, default=8, metavar="N", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--gpu-memory",
        type=float,
        metavar="GIB",
        help="say whether the run fits GPUs of this size, and the fastest settings that do",
    )
    parser.add_argument(
        "--gpu-model",
        choices=GPUS,
        default="h100",
        help="whose data sheet gives the time, and without --gpu-memory the size that `auto` "
        "fills (default: %(default)s)",
    )
    parser.add_argument(
        "--tokens",
        type=int,
        metavar="N",
        help="per sample (default: from data.path if given, or else data.max_tokens)",
    )
    parser.add_argument(
        "--images",
        type=int,
        metavar="N",
        help="per sample, each as large as allowed (default: from data.path if given, or else 1)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.epilog = "checkpoint.path is required, and needs to hold only config.json."


def run(args: argparse.Namespace) -> None:
    config = load_config(args, required=("checkpoint.path",))
    check_flag("--gpus", args.gpus, 2**14)
    check_flag("--gpus-per-node", args.gpus_per_node, 2**14)
    check_flag("--gpu-memory", args.gpu_memory, 2**16, least=0)
    check_flag("--images", args.images, 256, least=0)

    from tiletune.display import Display
    from tiletune.tools.plan.report import make_plan, plan_facts

    gpu_bytes = None if args.gpu_memory is None else args.gpu_memory * 2**30
    plan = make_plan(
        config, args.gpus, args.gpus_per_node, gpu_bytes, args.tokens, args.images, args.gpu_model
    )
    if args.json:
        print(json.dumps(plan, indent=2))
    else:
        Display(speaks=True).facts(plan_facts(plan))
