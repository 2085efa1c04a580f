"""Answer an OpenAI batch on several machines, with Ray Data: one engine on each GPU.

    python examples/ray_data_batch.py requests.jsonl answers/ --workers 8 \\
        --model Qwen/Qwen3-8B --adapter-dir /mnt/adapters

It joins the cluster in RAY_ADDRESS, or the one that runs on this machine. Every node needs loramux
and `ray[data]`, and must see the paths; those of the requests and the answers may be S3 URLs. The
answers are several JSONL files. Ray runs a lost worker's rows again, but a job that is itself
killed starts over, and nothing looks for a repeated `custom_id`.
"""

import argparse
from collections.abc import Iterator

import ray
from ray.data import ActorPoolStrategy
from ray.data.datasource import BlockBasedFileDatasink


def split_lines(file: dict) -> Iterator[dict]:
    """`read_text` would also split at U+2028, which JSON allows inside a prompt."""
    return ({"text": line.decode()} for line in file["bytes"].splitlines() if line.strip())


class Worker:
    def __init__(self, model: str, adapter_dirs: list[str]) -> None:
        from loramux import BatchLLM  # on the worker, since it imports torch

        self._llm = BatchLLM(model, adapter_dirs=adapter_dirs)

    def __call__(self, rows: dict) -> dict:
        return {"text": self._llm.answer(rows["text"])}


class JsonLines(BlockBasedFileDatasink):
    """The answers are JSON already, which `write_json` would quote."""

    def write_block_to_file(self, block, file) -> None:
        for row in block.iter_rows(public_row_format=True):
            file.write(f"{row['text']}\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("requests", help="A JSONL file, or a folder of them")
    parser.add_argument("answers", help="A new folder")
    parser.add_argument("--model", required=True)
    parser.add_argument("--adapter-dir", action="append", default=[])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rows", type=int, default=4096, help="How many a worker takes at once")
    arguments = parser.parse_args()

    ray.init(address="auto")
    lines = ray.data.read_binary_files(arguments.requests).flat_map(split_lines)
    answers = lines.repartition(target_num_rows_per_block=arguments.rows).map_batches(
        Worker,
        fn_constructor_args=(arguments.model, arguments.adapter_dir),
        batch_size=arguments.rows,
        compute=ActorPoolStrategy(size=arguments.workers),
        num_gpus=1 if ray.cluster_resources().get("GPU") else 0,
    )
    answers.write_datasink(JsonLines(arguments.answers, file_format="jsonl"))


if __name__ == "__main__":
    main()
