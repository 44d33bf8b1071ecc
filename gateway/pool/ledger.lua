-- The rules of ledger.py, run inside Valkey or Redis, where each request is atomic.
-- ARGV[1] is JSON: {op, lease_s, grace_s, silence_s, now?, ...}. The reply is JSON too.
-- During a deploy two releases share these keys, so they keep their names. 'line:GROUP' is a group's queue.
local request = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = request.now or clock[1] + clock[2] / 1e6

local function db(command, key, ...)
  return redis.call(command, KEYS[1] .. ':' .. key, ...)
end

local function get(hash, field)
  local text = db('HGET', hash, field)
  return text and cjson.decode(text)
end

local function count(hash, field, change)
  local value = db('HINCRBY', hash, field, change)
  if value == 0 then db('HDEL', hash, field) end
  return value
end

local function read(hash, field)
  return tonumber(db('HGET', hash, field)) or 0
end

local function total(hash)
  local sum = 0
  for _, value in ipairs(db('HVALS', hash)) do sum = sum + value end
  return sum
end

-- A store that is short of memory may evict any one of these keys, and then they no longer add up.
local function is_whole()
  local tickets, placed, slots = db('HLEN', 'tickets'), total('loads'), 0
  for _, group in ipairs(db('HKEYS', 'members')) do placed = placed + db('ZCARD', 'line:' .. group) end
  for _, text in ipairs(db('HVALS', 'offers')) do
    local offer = cjson.decode(text)
    slots = slots + offer.slots
    if read('loads', offer.url) < offer.slots and not db('ZSCORE', 'vacant:' .. offer.group, offer.url) then
      return false
    end
  end
  return tickets == placed and tickets == db('ZCARD', 'ticket_expiry') and tickets == total('members')
    and tickets == total('keys') and slots == total('slots') and db('HLEN', 'offers') == db('ZCARD', 'offer_expiry')
end

-- The gateways enter their workers and tickets again, as after a restart of the store.
if not is_whole() then
  for _, pattern in ipairs({ 'line:*', 'vacant:*', 'calls:*' }) do
    for _, key in ipairs(redis.call('KEYS', KEYS[1] .. ':' .. pattern)) do redis.call('DEL', key) end
  end
  for _, key in ipairs({ 'tickets', 'ticket_expiry', 'members', 'keys', 'loads', 'offers', 'offer_expiry', 'slots' }) do
    db('DEL', key)
  end
  db('HDEL', 'state', 'seen')
end

-- A store that nobody has written to lately was down, or is new. Until every gateway has had time to
-- renew its tickets, it cannot know which slots are free.
if now - read('state', 'seen') > request.silence_s then
  db('HSET', 'state', 'started', now, 'settled', now + request.grace_s)
end
db('HSET', 'state', 'seen', now)
local settled = now >= read('state', 'settled')

local function advertise(url)
  local offer = get('offers', url)
  if not offer then return end
  local load = read('loads', url)
  if load < offer.slots then
    local last = offer.overflow_after_s and 1 + 1000 * offer.overflow_after_s or 0
    db('ZADD', 'vacant:' .. offer.group, (offer.fill_order and offer.fill_order / 1e6 or load / offer.slots) + last, url)
  else
    db('ZREM', 'vacant:' .. offer.group, url)
  end
end

local function withdraw(url)
  local offer = get('offers', url)
  if not offer then return end
  db('HDEL', 'offers', url)
  db('ZREM', 'offer_expiry', url)
  db('ZREM', 'vacant:' .. offer.group, url)
  count('slots', offer.group, -offer.slots)
end

local function release(id)
  local ticket = get('tickets', id)
  if not ticket then return end
  db('HDEL', 'tickets', id)
  db('ZREM', 'ticket_expiry', id)
  db('SREM', 'calls:' .. ticket.key, id)
  count('keys', ticket.key, -1)
  count('members', ticket.group, -1)
  if ticket.worker then
    count('loads', ticket.worker, -1)
    advertise(ticket.worker)
  else
    db('ZREM', 'line:' .. ticket.group, id)
  end
end

local function occupy(ticket, url)
  ticket.worker = url
  db('HSET', 'tickets', ticket.id, cjson.encode(ticket))
  count('loads', url, 1)
  advertise(url)
end

local function least_loaded(group)
  return db('ZRANGE', 'vacant:' .. group, 0, 0)[1]
end

local function grant(group)
  while settled do
    local url = least_loaded(group)
    local id = url and db('ZRANGE', 'line:' .. group, 0, 0)[1]
    if not id then return end
    local ticket = get('tickets', id)
    local wait_s = get('offers', url).overflow_after_s or 0
    -- JSON rounds `since`, perhaps into the future.
    if ticket.since and math.max(0, now - ticket.since) < wait_s then return end
    db('ZREM', 'line:' .. group, id)
    occupy(ticket, url)
  end
end

-- Returns why the ticket is refused, if it is.
local function enter(ticket)
  release(ticket.id)
  if not ticket.order then
    if not settled then return 'store_unavailable' end
    grant(ticket.group)
    if ticket.key_limit > 0 and read('keys', ticket.key) >= ticket.key_limit then return 'too_many_calls' end
    if db('ZCARD', 'line:' .. ticket.group) >= ticket.max_waiting and not least_loaded(ticket.group) then
      return 'queue_full'
    end
    ticket.order, ticket.since = read('state', 'order') + 1, now
  end
  db('HSET', 'state', 'order', math.max(ticket.order, read('state', 'order')))
  db('SADD', 'calls:' .. ticket.key, ticket.id)
  count('keys', ticket.key, 1)
  count('members', ticket.group, 1)
  if ticket.worker then
    occupy(ticket, ticket.worker)
  else
    db('HSET', 'tickets', ticket.id, cjson.encode(ticket))
    db('ZADD', 'line:' .. ticket.group, ticket.order - ticket.priority * 1e12, ticket.id)
  end
end

local function expire()
  if not settled then return end
  for _, url in ipairs(db('ZRANGEBYSCORE', 'offer_expiry', '-inf', now)) do withdraw(url) end
  for _, id in ipairs(db('ZRANGEBYSCORE', 'ticket_expiry', '-inf', now)) do release(id) end
end

local function standing(id)
  local ticket = get('tickets', id)
  if ticket.worker then return { order = ticket.order, worker = ticket.worker } end
  local queue = 'line:' .. ticket.group
  return { order = ticket.order, position = db('ZRANK', queue, id) + 1, length = db('ZCARD', queue) }
end

local operations = {}

function operations.offer()
  for _, offer in ipairs(request.offers) do
    local known = get('offers', offer.url)
    if not known or known.group ~= offer.group or known.slots ~= offer.slots
        or known.overflow_after_s ~= offer.overflow_after_s or known.fill_order ~= offer.fill_order then
      withdraw(offer.url)
      db('HSET', 'offers', offer.url, cjson.encode(offer))
      count('slots', offer.group, offer.slots)
      advertise(offer.url)
    end
    db('ZADD', 'offer_expiry', now + request.lease_s, offer.url)
  end
end

function operations.withdraw() withdraw(request.url) end

function operations.release()
  for _, id in ipairs(request.ids) do release(id) end
end

function operations.owner()
  local ticket = get('tickets', request.id)
  if not (ticket or settled) then return { error = 'it is starting' } end
  return { owner = ticket and ticket.owner or '' }
end

function operations.spend()
  if now - request.age_s < read('state', 'started') then return { 'unknown' } end
  local earlier = db('SET', 'spent:' .. request.id, request.mark, 'EX', request.keep_s, 'NX', 'GET')
  return { (not earlier or earlier == request.mark) and 'first' or 'again' }
end

function operations.calls()
  expire()
  local calls = {}
  local ids = request.key == cjson.null and db('HKEYS', 'tickets') or db('SMEMBERS', 'calls:' .. request.key)
  for _, id in ipairs(ids) do calls[id] = get('tickets', id).about end
  return calls
end

function operations.adopters()
  if request.adopts then db('ZADD', 'adopters', now, request.own) else db('ZREM', 'adopters', request.own) end
  db('ZREMRANGEBYSCORE', 'adopters', '-inf', now - request.lease_s)
  local others = {}
  for _, each in ipairs(db('ZRANGE', 'adopters', 0, -1)) do others[each] = each ~= request.own or nil end
  return others
end

function operations.sync()
  expire()
  local standings, groups = {}, {}
  for _, ticket in ipairs(request.tickets) do
    local known = get('tickets', ticket.id)
    local refusal
    if known and (known.moves or 0) > ticket.moves then
      refusal = 'moved'
    elseif not known or (ticket.worker and ticket.worker ~= known.worker) then
      refusal = enter(ticket)
    elseif known.owner ~= ticket.owner or known.about ~= ticket.about or known.moves ~= ticket.moves then
      known.owner, known.about, known.moves = ticket.owner, ticket.about, ticket.moves
      db('HSET', 'tickets', known.id, cjson.encode(known))
    end
    if refusal then
      standings[ticket.id] = { refusal = refusal }
    else
      db('ZADD', 'ticket_expiry', now + request.lease_s, ticket.id)
      db('SADD', 'calls:' .. ticket.key, ticket.id)
    end
    groups[ticket.group] = true
  end
  for group in pairs(groups) do grant(group) end
  for _, ticket in ipairs(request.tickets) do
    standings[ticket.id] = standings[ticket.id] or standing(ticket.id)
  end
  return standings
end

function operations.groups()
  expire()
  local groups = {}
  for _, hash in ipairs(settled and { 'slots', 'members' } or {}) do
    for _, name in ipairs(db('HKEYS', hash)) do
      local waiting = db('ZCARD', 'line:' .. name)
      groups[name] = { slots = read('slots', name), busy = read('members', name) - waiting, waiting = waiting }
    end
  end
  return groups
end

return cjson.encode(operations[request.op]() or {})
