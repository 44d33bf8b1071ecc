"""The official SDK as the client, with every event checked against the SDK's own schemas."""

import asyncio
import base64
from contextlib import asynccontextmanager

from openai import AsyncOpenAI
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from duplex_codecs.resample import resample
from tests.support.clients import b64
from tests.support.media import opened, pieces, shape, silence, speech, tone
from tests.support.models import WEATHER, Agent, Answerer
from tests.support.servers import gateway_for

SCHEMA = TypeAdapter(RealtimeServerEvent)
QUESTION = resample(speech("colour") + silence(1), 16_000, 24_000)


@asynccontextmanager
async def sdk(model, **options):
    async with (
        gateway_for(model) as server,
        AsyncOpenAI(base_url=f"{server.http}/v1", api_key="unused") as client,
        client.realtime.connect(model="gpt-realtime", **options) as connection,
    ):

        async def until(kind):
            events = []
            async with asyncio.timeout(30):
                while not events or events[-1].type != kind:
                    events.append(SCHEMA.validate_json(await connection.recv_bytes(), strict=True))
            return events

        await until("session.created")
        yield connection, until


async def speak(connection, pcm):
    for piece in pieces(pcm, 4800):
        await connection.input_audio_buffer.append(audio=b64(piece))


async def test_a_spoken_turn_with_server_voice_detection():
    model = Answerer()
    async with sdk(model) as (connection, until):
        await connection.session.update(session={"type": "realtime", "instructions": "Be kind."})
        (updated,) = await until("session.updated")
        await connection.send({"type": "input_video_frame.append", "image": b64(shape("red"))})
        await speak(connection, QUESTION)
        events = await until("response.done")
    assert updated.session.audio.input.turn_detection.type == "server_vad"
    (transcribed,) = [event for event in events if "transcription" in event.type]
    assert [event.type for event in events if event is not transcribed] == [
        "input_audio_buffer.speech_started",
        "input_audio_buffer.speech_stopped",
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        "response.content_part.added",
        *["response.output_audio.delta", "response.output_audio_transcript.delta"] * 2,
        "response.output_audio.done",
        "response.output_audio_transcript.done",
        "response.content_part.done",
        "response.output_item.done",
        "conversation.item.done",
        "response.done",
    ]
    assert (transcribed.item_id, transcribed.transcript) == (events[0].item_id, "a question")
    audio = b"".join(base64.b64decode(e.delta) for e in events if e.type == "response.output_audio.delta")
    assert audio == tone(1, 24_000) * 2
    assert events[-1].response.output[0].content[0].transcript == "First sentence. Second sentence."
    assert (model.prompts[0].persona.instructions, model.prompts[0].history[0].text) == (
        "Be kind.",
        "a question",
    )
    assert model.units[0].base


async def test_manual_commit_starts_no_response_and_truncate_cuts_the_history():
    model = Answerer()
    async with sdk(model) as (connection, until):
        await connection.session.update(
            session={"type": "realtime", "audio": {"input": {"turn_detection": None}}}
        )
        await speak(connection, tone(0.3, 24_000))
        await connection.input_audio_buffer.clear()
        await until("input_audio_buffer.cleared")
        await speak(connection, QUESTION)
        await connection.input_audio_buffer.commit()
        await until("conversation.item.input_audio_transcription.completed")
        assert not model.prompts
        await connection.response.create()
        item = (await until("response.done"))[-1].response.output[0]
        await connection.conversation.item.truncate(item_id=item.id, content_index=0, audio_end_ms=1000)
        await until("conversation.item.truncated")
        await connection.conversation.item.retrieve(item_id=item.id)
        (retrieved,) = await until("conversation.item.retrieved")
        await connection.response.create()
        await until("response.done")
    assert retrieved.item.content[0].transcript == "First sentence."
    assert [turn.text for turn in model.prompts[1].history] == ["a question", "First sentence."]
    assert sum(len(unit.pcm) for unit in model.units) // 2 == len(QUESTION) // 3


async def test_text_and_image_items_with_a_text_reply():
    model = Answerer()
    async with sdk(model) as (connection, until):
        picture = {
            "type": "input_image",
            "image_url": f"data:image/jpeg;base64,{b64(shape('red', (1920, 1080)))}",
        }
        for name, content in (("gone", []), ("kept", [picture])):
            content = [{"type": "input_text", "text": name}, *content]
            await connection.conversation.item.create(
                item={"id": name, "type": "message", "role": "user", "content": content}
            )
        await connection.conversation.item.delete(item_id="gone")
        await until("conversation.item.deleted")
        await connection.response.create(response={"output_modalities": ["text"], "metadata": {"mine": "1"}})
        events = await until("response.done")
    (turn,) = model.prompts[0].history
    width, height = opened(turn.images[0]).size
    assert turn.text == "kept" and width * height <= 448 * 448
    assert not [event for event in events if "audio" in event.type]
    assert events[-1].response.output[0].content[0].text == "First sentence. Second sentence."
    assert events[-1].response.metadata == {"mine": "1"}


async def test_a_strict_client_gets_no_error_and_no_extension_for_what_is_lacking(caplog):
    async with sdk(Answerer(), extra_query={"extensions": "0"}) as (connection, until):
        audio = {"output": {"voice": "marin"}, "input": {"noise_reduction": {"type": "near_field"}}}
        tools = [{"type": "function", "name": "weather"}]
        await connection.session.update(
            session={"type": "realtime", "instructions": "Hi", "tools": tools, "audio": audio}
        )
        (updated,) = await until("session.updated")
        await connection.response.cancel(event_id="mine")
        (idle,) = await until("error")
    session = updated.session
    assert (session.instructions, session.audio.output.voice, session.tools) == ("Hi", None, [])
    assert session.capabilities["tools"] is False
    logged = [record.fields["why"] for record in caplog.records if record.message == "a setting was left out"]
    assert len(logged) == 3
    assert all(name in str(logged) for name in ("no tools: add --llm-url", "voice", "noise_reduction"))
    assert (idle.error.code, idle.error.event_id) == ("response_cancel_not_active", "mine")


async def test_a_tool_call_and_its_answer_pass_the_schemas():
    async with sdk(model := Agent(reply_s=1)) as (connection, until):
        await connection.session.update(session={"type": "realtime", "tools": [WEATHER]})
        await speak(connection, QUESTION)
        asked = await until("response.done")
        (call,) = asked[-1].response.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        await connection.conversation.item.create(item=result)
        await connection.response.create()
        answered = (await until("response.done"))[-1].response
    kinds = [event.type for event in asked if "transcription" not in event.type]
    assert kinds[kinds.index("response.created") :] == [
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        "response.function_call_arguments.delta",
        "response.function_call_arguments.delta",
        "response.function_call_arguments.done",
        "response.output_item.done",
        "conversation.item.done",
        "response.done",
    ]
    assert (call.name, call.arguments, call.status) == ("get_weather", '{"city": "Paris"}', "completed")
    assert "sunny" in answered.output[0].content[0].transcript
    assert answered.usage.total_tokens == answered.usage.input_tokens + answered.usage.output_tokens > 2
    assert model.prompts[0].persona.tools[0].parameters == WEATHER["parameters"]
