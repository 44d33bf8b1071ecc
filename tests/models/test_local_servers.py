"""llama.cpp's server and Ollama, both real, with SmolLM2-135M-Instruct."""

import json

import httpx
import pytest

from duplex import Persona, Tool, Turn
from duplex_codecs.pcm import to_wav
from gateway.prompts.chat_request import Chat, ChatRequest, ChatServer
from gateway.protocols import chat_completions
from tests.support import stand_ins
from tests.support.clients import client, said
from tests.support.llama_cpp import llama_cpp
from tests.support.media import tone
from tests.support.servers import gateway

pytestmark = pytest.mark.timeout(600)
# ChatML that insists on user, assistant, user, as Gemma's and Mistral's templates do.
STRICT = """
{%- set told = 1 if messages[0].role == 'system' else 0 %}
{%- for message in messages %}
{%- if loop.index0 >= told and (message.role == 'user') != ((loop.index0 - told) % 2 == 0) %}
{{- raise_exception('Conversation roles must alternate') }}
{%- endif %}
{{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
# So small a model calls a tool only right after examples, so this leaves the system message out.
WITH_TOOLS = """
{%- if tools %}
{{- '<|im_start|>system\\nCall one of ' + tools | tojson + '<|im_end|>\\n' }}
{%- for city in ['Rome', 'Oslo', 'Lima'] %}
{{- '<|im_start|>user\\nWhat is the weather in ' + city + '?<|im_end|>\\n<|im_start|>assistant\\n' }}
{{- '<tool_call>{"name": "weather", "arguments": {"city": "' + city + '"}}</tool_call><|im_end|>\\n' }}
{%- endfor %}
{%- endif %}
{%- for message in messages if message.role != 'system' %}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson + '}</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Paris"]}}, "required": ["city"]}


@pytest.fixture(params=["chat", "cascade"])
async def route(request):
    """The worker that reaches a server by one of the two routes. The speech servers are stand-ins."""
    async with stand_ins.Speech().running() as speech:
        cascade = f"cascade?stt_url={speech.url}&tts_url={speech.url}&llm_url="
        yield lambda url: ("chat+" if request.param == "chat" else cascade) + url


async def ask(call, text):
    await call.type(text)
    return await call.next("response.done", timeout_s=60)


async def test_talk_goes_on_with_a_strict_template_after_a_greeting_and_past_the_context(ollama, route):
    with llama_cpp(ollama[1], "--jinja", "--chat-template", STRICT) as url:
        async with gateway(route(url)) as server, client(server) as call:
            await call.configure(output_modalities=["text"], max_output_tokens=12, temperature=0)
            await call.send("response.create")
            await call.next("response.done", timeout_s=60)
            rule = {"role": "system", "content": [{"type": "input_text", "text": "Be brief."}]}
            await call.send("conversation.item.create", item=rule)
            for number in range(6):
                await ask(call, f"{number}: " + "1 2 3 4 5 6 7 8 9, " * 6)
            done = await ask(call, "What is the capital of France?")
    assert not call.errors() and "Paris" in said(done)
    assert sum("outgrown" in event["message"] for event in call.all("gateway.warning")) == 1


async def test_a_tool_call_is_streamed_and_half_of_one_is_never_offered(ollama, route):
    with llama_cpp(ollama[1], "--jinja", "--chat-template", WITH_TOOLS) as url:
        async with gateway(route(url)) as server:
            for most in (21, 100):
                async with client(server) as call:
                    tool = {"type": "function", "name": "weather", "parameters": CITY}
                    await call.configure(tools=[tool], temperature=0, max_output_tokens=most)
                    done = await ask(call, "What is the weather in Paris?")
                    assert call.all("response.function_call_arguments.delta")
                if most == 21:
                    cut = done["response"]
                    assert not call.all("response.function_call_arguments.done")
    assert cut["status_details"] == {"type": "incomplete", "reason": "max_output_tokens"}
    made = call.all("response.function_call_arguments.done")[0]
    assert (made["name"], json.loads(made["arguments"])) == ("weather", {"city": "Paris"})
    assert len(call.all("response.function_call_arguments.delta")) > 1


async def test_a_reply_with_no_sound_brings_a_warning(ollama):
    with llama_cpp(ollama[1]) as url:
        async with gateway(f"chat+{url}") as server, client(server) as call:
            await call.configure(max_output_tokens=5)
            await ask(call, "Hello.")
    assert "text alone" in call.all("gateway.warning")[0]["message"]


def adapted(url, request):
    """The request after the server has refused it once."""
    response = httpx.post(f"{url}/chat/completions", json=request.body(), timeout=60)
    assert response.is_error
    request.adapt(chat_completions.HttpError(response.status_code, response.content))
    return request.body()


def test_ollama_is_asked_again_without_the_tools_that_its_model_lacks(ollama):
    persona = Persona(tools=(Tool("weather", "", CITY),))
    assert "tools" not in adapted(
        ollama[0], ChatRequest(Chat(ChatServer("tiny")), [Turn("", "user", "Hi")], persona)
    )


def test_both_are_asked_again_with_sound_in_the_form_that_they_take(ollama):
    with llama_cpp(ollama[1]) as url:
        for each in (url, ollama[0]):
            request = ChatRequest(
                Chat(ChatServer("tiny")), [Turn("a", "user")], Persona(), {"a": to_wav(tone(1), 16_000)}
            )
            assert adapted(each, request)["messages"][0]["content"][0]["type"] == "input_audio"
