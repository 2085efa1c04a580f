"""`adapter_config.json`: the fields that change the maths, and those that rule an adapter out."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from loramux.adapters.files import (
    CONFIG,
    MEND,
    SENTENCE_MODULES,
    is_classifier,
    read_json,
    read_json_object,
    refusal,
)
from loramux.adapters.peft.remedies import MERGE, SAME_RUN
from loramux.adapters.tasks import Task
from loramux.errors import explain

_Rank = Annotated[int, Field(ge=1, lt=2**31)]
_Model = TypeVar("_Model", bound=BaseModel)
_TokenId = Annotated[int, Field(ge=0, lt=2**31)]

_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_BASE_CHANGING_INITIALISATIONS = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")
# Any other task is served. Some decoder adapters claim SEQ_2_SEQ_LM, and older PEFT took any text.
_UNSERVED_TASKS = ("TOKEN_CLS", "QUESTION_ANS")
_OTHER_MATHS = {
    "layer_replication": ("changes the stack of layers", MERGE),
    "kasa_config": ("truncates the base weights", MERGE),
    "use_bdlora": ("stores block-diagonal factors", "Save them expanded, as plain LoRA"),
    "arrow_config": ("routes each token among other adapters", "Serve those adapters themselves"),
    "enable_lora": ("is for a fused layer that PEFT no longer has", "Save it with a current PEFT"),
}
# These choose modules, which the tensors' keys already tell, or matter only in training.
_IRRELEVANT = """
    astra_config auto_mapping base_model_name_or_path bias corda_config eva_config exclude_modules
    fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config
    lora_dropout lora_ga_config megatron_config megatron_core merge_weights modules_to_tie
    monteclora_config peft_type qalora_group_size revision runtime_config target_modules
    target_modules_to_tie task_type use_qalora velora_config
""".split()  # noqa: SIM905


class AdapterConfig(BaseModel):
    """The defaults are PEFT's. Like PEFT, this passes over fields that it does not know."""

    model_config = ConfigDict(frozen=True, extra="allow")

    r: _Rank = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    use_dora: bool = False
    lora_bias: bool = False
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[_TokenId] | dict[str, list[_TokenId]] = []
    ensure_weight_tying: bool = False
    alora_invocation_tokens: list[_TokenId] = []
    peft_version: str = ""

    @property
    def unknown_fields(self) -> list[str]:
        """Those that are switched on, and so might have meant something to their writer."""
        extra = self.model_extra or {}
        return sorted(name for name, value in extra.items() if value and name not in _IRRELEVANT)


def read_config(folder: Path) -> AdapterConfig:
    fields = read_json_object(folder / CONFIG)
    _refuse_other_formats(fields)
    _refuse_other_maths(fields)
    # Null means "not set", except that no default can stand in for the scale.
    given = {
        name: value
        for name, value in fields.items()
        if value is not None or name in ("r", "lora_alpha")
    }
    try:
        config = AdapterConfig.model_validate(given)
    except ValidationError as error:
        raise refusal(CONFIG, explain(error, ())[0], "Set it to the value of training") from None
    for name, value in config:
        if value is False and isinstance(fields.get(name), str):
            cause = f"{name} is the text {fields[name]!r}, and PEFT takes any text for true"
            raise refusal(CONFIG, cause, "Write true or false, without quotes")
    if config.use_dora and (config.lora_bias or config.alora_invocation_tokens):
        raise refusal(
            CONFIG,
            "PEFT does not define use_dora together with lora_bias or alora_invocation_tokens",
            SAME_RUN,
        )
    return config


def find_task(folder: Path, config: AdapterConfig) -> Task:
    """sentence-transformers does not mind what task_type says, and many leave it out."""
    fields = config.model_extra or {}
    if is_classifier(fields):
        return "classify"
    says_so = str(fields.get("task_type")).upper() == "FEATURE_EXTRACTION"
    return "embed" if says_so or (folder / SENTENCE_MODULES).exists() else "generate"


def read_side_file(folder: Path, name: str, model: type[_Model]) -> _Model:
    """A JSON file beside the config, with the model's defaults if there is none."""
    content = read_json(folder / name, name) if (folder / name).exists() else {}
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise refusal(name, explain(error, ())[0], MEND) from None


def _refuse_other_formats(fields: dict[str, Any]) -> None:
    convert = "Convert the adapter to PEFT's format"
    if "peft_type" not in fields:
        if "lora_parameters" in fields:
            raise refusal(CONFIG, "it is an MLX config", convert)
        if "model_class" in fields:
            raise refusal(CONFIG, "it is an AdapterHub config", convert)
        raise refusal(
            CONFIG,
            "it has no peft_type, so PEFT did not write it",
            'A LoRA config needs "peft_type": "LORA", "r" and "lora_alpha"',
        )
    if str(fields["peft_type"]).upper() != "LORA":
        cause = f"peft_type is {fields['peft_type']!r}, not 'LORA'"
        raise refusal(CONFIG, cause, f"{MERGE}, unless it is LoRA and only misspelt")
    for written, meant in (("rank", "r"), ("alpha", "lora_alpha")):
        if written in fields and meant not in fields:
            raise refusal(CONFIG, f"it has {written!r} but no {meant!r}", "Rename the field")


def _refuse_other_maths(fields: dict[str, Any]) -> None:
    task = fields.get("task_type")
    if str(task).upper() in _UNSERVED_TASKS:
        raise refusal(
            CONFIG,
            f"task_type is {task!r}, whose head on each token is not served",
            "Serve an adapter that was trained as CAUSAL_LM, SEQ_CLS or FEATURE_EXTRACTION",
        )
    if fields.get("alora_invocation_tokens") and task != "CAUSAL_LM":
        raise refusal(
            CONFIG,
            f"PEFT never activates alora_invocation_tokens when task_type is {task!r}",
            "Set it to CAUSAL_LM, if the adapter was trained so",
        )
    _refuse_changed_base(fields.get("init_lora_weights"))
    for name, (effect, remedy) in _OTHER_MATHS.items():
        if fields.get(name) not in (None, False, []):
            raise refusal(CONFIG, f"{name} {effect}", remedy)


def _refuse_changed_base(initialisation: object) -> None:
    """Some initialisations move part of the base into the factors, and train against the rest."""
    method = str(initialisation).lower()
    if not initialisation or initialisation == 1 or method in _PLAIN_INITIALISATIONS:
        return
    if not method.startswith(_BASE_CHANGING_INITIALISATIONS):
        raise refusal(
            CONFIG,
            f"init_lora_weights is {initialisation!r}, a method that loramux does not know",
            "Set it to true if the method leaves the base's weights unchanged",
        )
    raise refusal(
        CONFIG,
        f"init_lora_weights is {initialisation!r}, so it was trained against a changed base",
        MERGE
        if method == "loftq"
        else "Save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion",
    )
