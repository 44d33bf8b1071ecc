from google.adk.agents import Agent
from google.adk.models import Gemini
from google.genai import Client


def get_weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"sunny in {city}"


def agent(host, key, name):
    client = Client(api_key=key, http_options={"base_url": f"https://{host}"})
    return Agent(name="assistant", model=Gemini(model=name, client=client), tools=[get_weather])
