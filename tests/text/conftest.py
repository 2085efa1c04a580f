from tests.adapters.conftest import bucket, s3, s3_endpoint  # noqa: F401
from tests.api.conftest import pytest_itemcollected, zoo  # noqa: F401
