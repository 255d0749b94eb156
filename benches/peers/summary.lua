-- For wrk: prints requests, bytes, microseconds and errors as the last line.
-- There is no per-response hook, since one would slow wrk down.
function done(summary)
  local e = summary.errors
  local errors = e.connect + e.read + e.write + e.status + e.timeout
  io.write(string.format("%d %d %d %d\n", summary.requests, summary.bytes, summary.duration, errors))
end
