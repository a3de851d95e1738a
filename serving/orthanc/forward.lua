-- Sends each new 2-D mammogram to the listener, in order, and retries until the listener has stored it.
--
-- The queue is Orthanc's own log of changes. The position in it is saved in the storage directory, so it
-- outlasts a restart of Orthanc. One asynchronous job runs at a time, and its end starts the next.

local MODALITY = 'cad'
local MAX_REFUSAL_COUNT = 5
-- Without a heartbeat there is no timer. HTTP requests wait while the script sleeps, so the sleep is short.
-- It closes Orthanc's sockets and database lock, which would otherwise keep a killed Orthanc from restarting.
local SLEEP_COMMAND = [[exec bash -c 'for fd in {3..254}; do exec {fd}>&-; done; exec sleep 1']]
local FORWARDED_CLASSES = {
  ['1.2.840.10008.5.1.4.1.1.1.2'] = true,    -- Digital Mammography X-Ray, For Presentation
  ['1.2.840.10008.5.1.4.1.1.1.1'] = true,    -- Digital X-Ray, For Presentation
  ['1.2.840.10008.5.1.4.1.1.1'] = true,      -- Computed Radiography
  ['1.2.840.10008.5.1.4.1.1.7'] = true,      -- Secondary Capture
  ['1.2.840.10008.5.1.4.1.1.7.2'] = true,    -- Multi-frame Grayscale Byte Secondary Capture
  ['1.2.840.10008.5.1.4.1.1.7.3'] = true,    -- Multi-frame Grayscale Word Secondary Capture
  ['1.2.840.10008.5.1.4.1.1.13.1.3'] = true, -- Breast Tomosynthesis, whose single frames are synthetic 2-D
}

local start_time = os.date('!%Y%m%dT%H%M%S')
local position = nil -- the sequence number of the last change that needs no more work
local active_job = nil
local refusal_count = 0
local has_heartbeat = false
local is_stopping = false

local function get_json(uri)
  local body = RestApiGet(uri)
  return body and ParseJson(body)
end

local function get_position_path()
  return GetOrthancConfiguration().StorageDirectory .. '/mammo-tf-forwarded'
end

local function save_position(sequence_number)
  position, refusal_count = sequence_number, 0
  local path = get_position_path()
  local file = io.open(path .. '.partial', 'w')
  if not (file and file:write(string.format('%d', position)) and file:close() and os.rename(path .. '.partial', path)) then
    print('mammo-tf: cannot write ' .. path)
  end
end

-- On the first start, the archive's earlier instances are skipped.
local function load_position()
  local file = io.open(get_position_path(), 'r')
  if file then
    position = file:read('*n')
    file:close()
  end
  local skipped = 0
  while not position do
    local page = get_json(string.format('/changes?since=%d&limit=1000', skipped))
    for _, change in ipairs(page.Changes) do
      if change.Date >= start_time then
        return save_position(skipped)
      end
      skipped = change.Seq
    end
    if page.Done then
      save_position(skipped)
    end
  end
end

local function should_forward(change)
  if change.ChangeType ~= 'NewInstance' then
    return false
  end
  local tags = get_json('/instances/' .. change.ID .. '/simplified-tags')
  if not tags then
    assert(RestApiGet('/system'), 'Orthanc is stopping') -- otherwise the instance is deleted or damaged
    return false
  end
  return FORWARDED_CLASSES[tags.SOPClassUID or '']
    and (tonumber(tags.NumberOfFrames or '') or 1) <= 1
    and (tags.Modality == 'MG' or tags.BodyPartExamined == 'BREAST')
    and tags.Manufacturer ~= 'mammo-tf'
end

local function forward_next()
  if not position then
    load_position()
  end
  while not (active_job or is_stopping) do
    local page = get_json(string.format('/changes?since=%d&limit=100', position))
    if not page or #page.Changes == 0 then
      return
    end
    for _, change in ipairs(page.Changes) do
      if should_forward(change) then
        local request = DumpJson({ Resources = { change.ID }, Synchronous = false }, true)
        local response = assert(RestApiPost('/modalities/' .. MODALITY .. '/store', request), 'no job was submitted')
        active_job = { id = ParseJson(response).ID, change = change }
        return
      end
      position = change.Seq
    end
    save_position(position)
  end
end

-- Whether the listener is up and has room, so that the failure is the instance's own.
local function is_refusal(job_id)
  local details = (get_json('/jobs/' .. job_id) or {}).ErrorDetails or ''
  if details:find('connecting to AET') or details:upper():find('0XA7') then
    return false
  end
  return RestApiPost('/modalities/' .. MODALITY .. '/echo', '{}') ~= nil
end

function Initialize()
  forward_next()
end

-- Orthanc waits for its queue of events to empty, which the retries would prevent.
function Finalize()
  is_stopping = true
end

function OnStoredInstance()
  forward_next()
end

-- Orthanc 1.10 never calls it. Newer versions do, from a thread that does not survive an error.
function OnHeartBeat()
  has_heartbeat = true
  local is_ok, message = pcall(forward_next)
  if not is_ok then
    print('mammo-tf: ' .. tostring(message))
  end
end

function OnJobSuccess(job_id)
  if active_job and active_job.id == job_id then
    save_position(active_job.change.Seq)
    active_job = nil
    forward_next()
  end
end

function OnJobFailure(job_id)
  if not active_job or active_job.id ~= job_id then
    return
  end
  local change = active_job.change
  active_job = nil
  if is_refusal(job_id) then
    refusal_count = refusal_count + 1
  end
  if refusal_count >= MAX_REFUSAL_COUNT then
    print('mammo-tf: the listener refuses the instance ' .. change.ID .. ', which is given up')
    save_position(change.Seq)
  elseif has_heartbeat then
    return
  else
    os.execute(SLEEP_COMMAND)
  end
  forward_next()
end
