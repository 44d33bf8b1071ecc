from agents import function_tool
from agents.realtime import RealtimeAgent, RealtimeRunner


@function_tool
def get_weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"sunny in {city}"


async def connect(host, key):
    agent = RealtimeAgent(name="Assistant", instructions="Answer briefly.", tools=[get_weather])
    return await RealtimeRunner(agent).run(model_config={"url": f"ws://{host}/v1/realtime", "api_key": key})
