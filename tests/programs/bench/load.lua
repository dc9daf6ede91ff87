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

local case, turns, history, sent = nil, 0, "", 0
local ANSWER = "errors.log mentions a timeout: worker 7 timed out after 30000 ms."

local function turn(n, output)
  if case == "text" then
    return ',{"role":"assistant","content":"' .. ANSWER .. '"},{"role":"user","content":"' .. output .. '"}'
  end
  local id = case == "foreign" and '"call_Xq7' .. n .. 'Zk"' or '"call_lab0t' .. n .. 'p0"'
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
local SCHEMA = '{"type":"object","properties":{"path":{"type":"string"}}}'
local TOOL = '"name":"read_file","description":"Read a file.",'
-- The path, and the body before and after the question.
local DIALECTS = {
  responses = { "/v1/responses", '{"model":"gpt-4o","tools":[{"type":"function",' .. TOOL .. '"parameters":' .. SCHEMA
    .. '}],"input":[{"role":"user","content":"', '"}' },
  messages = { "/v1/messages", '{"model":"claude-sonnet-4-5","max_tokens":1000,"tools":[{' .. TOOL .. '"input_schema":' .. SCHEMA
    .. '}],"messages":[{"role":"user","content":"', '"}' },
  gemini = { "/v1beta/models/gemini-2.5-flash:generateContent", '{"tools":[{"functionDeclarations":[{' .. TOOL .. '"parameters":' .. SCHEMA
    .. '}]}],"contents":[{"role":"user","parts":[{"text":"', '"}]}' },
  converse = { "/model/amazon.nova-micro-v1:0/converse", '{"toolConfig":{"tools":[{"toolSpec":{' .. TOOL .. '"inputSchema":{"json":' .. SCHEMA
    .. '}}}]},"messages":[{"role":"user","content":[{"text":"', '"}]}' },
}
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
  if DIALECTS[case] then
    path, body = DIALECTS[case][1], DIALECTS[case][2] .. text(8) .. DIALECTS[case][3]
  elseif case == "long" or case == "foreign" or case == "text" then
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
