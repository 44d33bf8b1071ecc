from google.genai.types import HttpOptions
from livekit.agents import Agent, AgentSession, function_tool
from livekit.plugins import google, openai


@function_tool
async def get_weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"sunny in {city}"


agent = Agent(instructions="Answer briefly.", tools=[get_weather])


def over_openai(host, key):
    return AgentSession(llm=openai.realtime.RealtimeModel(base_url=f"http://{host}/v1", api_key=key))


def over_gemini(host, key):
    options = HttpOptions(base_url=f"https://{host}")
    return AgentSession(llm=google.realtime.RealtimeModel(http_options=options, api_key=key))


def over_live(host, key):
    return AgentSession(llm=openai.realtime.GPTLiveModel(base_url=f"http://{host}/v1", api_key=key))
