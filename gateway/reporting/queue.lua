-- `Queue.exchange` of queue.py, run inside Valkey or Redis. The request and the reply are MessagePack.
local request = cmsgpack.unpack(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function db(command, key, ...)
  return redis.call(command, KEYS[1] .. ':webhooks:' .. key, ...)
end

-- Returns false if its tenant has no room for it.
local function write(new)
  local key, tenant = 'id:' .. new.id, new.tenant_id
  local known = tonumber(db('HGET', key, 'version'))
  if known and known > new.version then return true end
  local growth = #new.body - db('HSTRLEN', key, 'body')
  local used = growth + (tonumber(db('HGET', 'bytes', tenant)) or 0)
  if not known and growth > 0 and used > request.tenant_bytes then return false end
  db('HSET', key, 'version', new.version, 'body', new.body)
  if used > 0 then db('HSET', 'bytes', tenant, used) else db('HDEL', 'bytes', tenant) end
  db('ZREM', 'due:' .. tenant, new.id)
  db('ZREM', 'checkpoints:' .. tenant, new.id)
  local due_in_s = new.due_at - request.now -- So that the machines' clocks need not agree.
  if new.body == '' then
    db('EXPIRE', key, math.ceil(due_in_s))
  else
    db('PERSIST', key)
    db('ZADD', (new.is_checkpoint and 'checkpoints:' or 'due:') .. tenant, now + due_in_s, new.id)
  end
  return true
end

local due, refused, room = {}, {}, request.batch_bytes
for _, new in ipairs(request.writes) do
  if not write(new) then table.insert(refused, new.id) end
end
for _, tenant in ipairs(db('HKEYS', 'bytes')) do
  local free = request.at_once - (request.busy[tenant] or 0)
  for _, queue in ipairs(request.checkpoints and { 'due:', 'checkpoints:' } or { 'due:' }) do
    for _, id in ipairs(db('ZRANGEBYSCORE', queue .. tenant, '-inf', now + 0.001, 'LIMIT', 0, math.max(0, free))) do
      if room <= 0 then break end
      local version, body = unpack(db('HMGET', 'id:' .. id, 'version', 'body'))
      db('ZADD', queue .. tenant, now + request.lease_s, id)
      table.insert(due, { id = id, tenant_id = tenant, version = tonumber(version) or 0, body = body or '' })
      free, room = free - 1, room - #(body or '')
    end
  end
end
return cmsgpack.pack({ due = due, refused = refused })
