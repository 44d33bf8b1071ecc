from google import genai

WEATHER = {
    "name": "get_weather",
    "description": "Tells the weather in a city.",
    "parameters": {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}},
}


def connect(host, key):
    client = genai.Client(api_key=key, http_options={"base_url": f"https://{host}"})
    config = {"tools": [{"function_declarations": [WEATHER]}], "output_audio_transcription": {}}
    return client.aio.live.connect(model="default", config=config)
