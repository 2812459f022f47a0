"""Puts command lines through vLLM's own parser and its checks of a model. It runs in vLLM's venv.

It reads {name: arguments} from the first file, and writes vLLM's version and each refusal to the
second.
"""

import json
import sys
from pathlib import Path

import vllm
from vllm.config import LoRAConfig, ParallelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser


def refusal(parser, arguments):
    try:
        args = parser.parse_args(arguments)
        ServeSubcommand().validate(args)
        args.model = args.model_tag
        engine = AsyncEngineArgs.from_cli_args(args)
        model = engine.create_model_config()
        model.verify_with_parallel_config(
            ParallelConfig(tensor_parallel_size=engine.tensor_parallel_size)
        )
        LoRAConfig(max_lora_rank=engine.max_lora_rank, target_modules=engine.lora_target_modules)
    except (Exception, SystemExit) as error:
        return repr(error)
    return None


if __name__ == "__main__":
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    lines = json.loads(Path(sys.argv[1]).read_text())
    refusals = {name: refusal(parser, arguments) for name, arguments in lines.items()}
    Path(sys.argv[2]).write_text(json.dumps({"version": vllm.__version__, "refusals": refusals}))
