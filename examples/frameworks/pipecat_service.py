from google.genai.types import HttpOptions
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.google.gemini_live.llm import GeminiLiveLLMService
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.live.llm import OpenAILiveLLMService, ResponsesDelegation
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.responses.llm import OpenAIResponsesLLMSettings


async def get_weather(params: FunctionCallParams, city: str):
    """Tells the weather in a city."""
    await params.result_callback(f"sunny in {city}")


context = LLMContext([{"role": "user", "content": "Say hello."}], tools=[get_weather])


def over_openai(host, key):
    return OpenAIRealtimeLLMService(base_url=f"ws://{host}/v1/realtime", api_key=key)


def over_gemini(host, key):
    return GeminiLiveLLMService(http_options=HttpOptions(base_url=f"https://{host}"), api_key=key)


def over_live(host, key):
    tools = ResponsesDelegation(OpenAIResponsesLLMSettings(model="default"))
    return OpenAILiveLLMService(base_url=f"ws://{host}/v1/live/sessions", api_key=key, delegation=tools)
