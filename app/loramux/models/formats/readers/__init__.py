"""The quantised checkpoint formats. A new one is a `Reader` and a row of `READERS`."""

from collections.abc import Callable

from loramux.errors import ModelError
from loramux.models.formats.readers.awq import AwqReader
from loramux.models.formats.readers.bitsandbytes import BitsAndBytesReader
from loramux.models.formats.readers.compressed_tensors import CompressedTensorsReader
from loramux.models.formats.readers.fp8 import Fp8Reader
from loramux.models.formats.readers.gptq import GptqReader
from loramux.models.formats.readers.mxfp4 import Mxfp4Reader
from loramux.models.formats.readers.reader import Fields, Reader

READERS: dict[str, Callable[[Fields], Reader]] = {  # by `quant_method`
    "compressed-tensors": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "gptq": GptqReader,
    "awq": AwqReader,
    "bitsandbytes": BitsAndBytesReader,
    "mxfp4": Mxfp4Reader,
}


def find_reader(quantization_config: object) -> Reader:
    """Raises `ModelError`, naming the field, for a method or an option that is not implemented."""
    if not isinstance(quantization_config, dict):
        raise ModelError("quantization_config in config.json is not a JSON object")
    if {"load_in_4bit", "load_in_8bit"} & quantization_config.keys():  # older files name no method
        quantization_config = {"quant_method": "bitsandbytes", **quantization_config}
    fields = Fields(quantization_config)
    return READERS[fields.one_of("quant_method", *READERS)](fields)
