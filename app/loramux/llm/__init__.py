"""The engine in this process, without Ray. `llm.py` is the API, and `driver.py` steps for it."""

from loramux.llm.llm import LLM

__all__ = ["LLM"]
