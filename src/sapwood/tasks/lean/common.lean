/- What the prover and the judge both begin with: a theorem's statement, and a line of JSON for each request. -/
import Lean
open Lean Elab

/-- The host gives every theorem this name. Library search passes over one that begins with `_`. -/
def stated : Name := `_stated

/-- Lean after reading a header, and a theorem whose proof is `sorry`. -/
structure Statement where
  state : Command.State
  info : TheoremVal

def firstError (log : MessageLog) : IO Unit := do
  if let some message := log.toList.find? (·.severity matches .error) then
    throw (.userError (← message.data.toString))

def readStatement (imported : IO.Ref (List (Array Import × Environment))) (source : String) : IO Statement := do
  let input := Parser.mkInputContext source "theorem"
  let (header, position, log) ← Parser.parseHeader input
  let imports := headerToImports header
  if ((← imported.get).lookup imports).isNone then
    for name in imports do discard (findOLean name.module)  -- before the others take time and memory
    unsafe enableInitializersExecution
    let env ← importModules imports {} (loadExts := true)
    imported.modify ((imports, env.setMainModule `Theorem) :: ·)
  let some env := (← imported.get).lookup imports | throw (.userError "nothing was imported")
  let state := (← IO.processCommands input position (Command.mkState env log)).commandState
  firstError state.messages
  let some (.thmInfo info) := state.env.find? stated | throw (.userError "it states no theorem")
  return { state := { state with messages := {} }, info }

def field (α) [FromJson α] (request : Json) (key : String) : IO α :=
  IO.ofExcept (request.getObjValAs? α key)

def serve (answer : Statement → Json → IO Json) : IO Unit := do
  initSearchPath (← getBuildDir)
  let (input, output) := (← IO.getStdin, ← IO.getStdout)
  let imported ← IO.mkRef []
  let recent : IO.Ref (List (String × Statement)) ← IO.mkRef []
  let reply (line : String) : IO Json := do
    let request ← IO.ofExcept (Json.parse line)
    let source ← field String request "source"
    if let some statement := (← recent.get).lookup source then
      return ← answer statement request
    let statement ← readStatement imported source
    recent.modify fun others => (source, statement) :: others.take 255
    answer statement request
  repeat
    let line ← input.getLine
    if line.isEmpty then break
    let json ← try reply line catch error => pure (Json.mkObj [("error", toString error)])
    output.putStrLn json.compress
    output.flush
