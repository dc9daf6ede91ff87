-- Requests for wrk. Except in the case "same", each ends in text that the server has not seen.
-- Arguments: case, turns, seed.
local words = {}
for word in ("worker queue timed out after retry job disk full request order reply cache the a of in "
  .. "error warning started finished connection reset report daily soft limit depth"):gmatch("%S+") do
  words[#words + 1] = word
end

local function text(count)
  local parts = {}
  for i = 1, count do
    parts[i] = i % 8 == 0 and math.random(99999) or words[math.random(#words)]
  end
  return table.concat(parts, " ")
end

local function turn(n, output)
  local id = '"call_lab0t' .. n .. 'p0"'
  return ',{"role":"assistant","content":null,"tool_calls":[{"id":' .. id .. ',"type":"function",'
    .. '"function":{"name":"read_file","arguments":"{\\"path\\":\\"log' .. n .. '.txt\\"}"}}]},'
    .. '{"role":"tool","tool_call_id":' .. id .. ',"content":"' .. output .. '"}'
end

local function opening(task, more)
  return '{"model":"gpt-4o",' .. more .. '"tools":[{"type":"function","function":{"name":"read_file",'
    .. '"description":"Read a file.","parameters":{"type":"object","properties":{"path":{"type":"string"}}}}}],'
    .. '"messages":[{"role":"system","content":"You are a file assistant."},{"role":"user","content":"' .. task .. '"}'
end

local RESULT_WORDS = 182 -- about 1.1 KB
local case, turns, history, sent = nil, 0, "", 0
local headers = { ["Content-Type"] = "application/json" }

function init(args)
  case, turns = args[1], tonumber(args[2])
  math.randomseed(tonumber(args[3]))
  local parts = { opening(text(8), "") }
  for n = 0, turns - 2 do parts[#parts + 1] = turn(n, text(RESULT_WORDS)) end
  history = table.concat(parts)
end

function request()
  local path, body = "/v1/chat/completions", nil
  if case == "long" then
    body = history .. turn(turns - 1, text(8))
  elseif case == "fresh" then
    local n = sent % turns
    history = n == 0 and opening(text(8), "") or history .. turn(n - 1, text(RESULT_WORDS))
    body = history
  elseif case == "same" then
    body = history
  elseif case == "scopes" then
    path = "/reply/s" .. sent % 10000 .. (sent % 3 == 0 and "/v1/responses" or "/v1/chat/completions")
    body = sent % 3 == 0 and '{"model":"gpt-4o","input":[{"role":"user","content":"' .. text(60) .. '"}' or opening(text(60), "")
  else
    body = opening(text(8), case == "stream" and '"stream":true,' or "")
  end
  sent = sent + 1
  return wrk.format("POST", path, headers, body .. "]}")
end
