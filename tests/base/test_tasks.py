import asyncio

import pytest

from gateway.base.tasks import race


async def test_a_cancellation_that_comes_together_with_a_failure_is_not_lost():
    async def fail():
        asyncio.get_running_loop().call_soon(racing.cancel)
        raise ValueError

    racing = asyncio.create_task(race(fail(), asyncio.sleep(60)))
    with pytest.raises(asyncio.CancelledError):
        await racing
