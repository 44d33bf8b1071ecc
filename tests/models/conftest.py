import pytest

from tests.support.llama_cpp import ollama_with


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    with ollama_with("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("ollama")) as found:
        yield found
