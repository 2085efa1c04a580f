"""OpenAI's batch files: a request on each line in, and an answer on each line out.

lines.py         one request, and the line that answers it
files.py         the two files, and how a run that was killed goes on
sender.py        sends a request, and decides when to try it again
local.py         a whole server in this process, for a batch without one
"""

from loramux.config import EngineSettings

BATCH_SETTINGS = (
    *EngineSettings.model_fields,
    *("served_name", "chat_format", "adapters", "adapter_dirs", "allowed_sources"),
)
