/- Runs the model's tactics, and gives the goals that are left or else the proof term. It is not trusted. -/

def parseTactics (env : Environment) (text : String) : Except String Syntax :=
  let input := Parser.mkInputContext text "tactic"
  let parser := Parser.andthenFn Parser.whitespace Parser.Tactic.tacticSeq.fn
  let state := parser.run input { env, options := {} } (Parser.getTokenTable env) (Parser.mkParserState text)
  if let some error := state.errorMsg then .error (toString error)
  else if input.atEnd state.pos then .ok state.stxStack.back
  else .error "expected a tactic, and nothing after it"

/-- The first word that may not be used, however deep in a term it stands. -/
partial def barredWord (isTactic : Name → Bool) (refused permitted : Array String) : Syntax → Option String
  | .atom _ word => if refused.contains word then word else none
  | .node _ kind parts =>
    let word := ((parts.find? (·.isAtom)).map (·.getAtomVal)).getD kind.toString
    if isTactic kind && kind != ``Lean.cdot && !permitted.isEmpty && !permitted.contains word then word
    else parts.findSome? (barredWord isTactic refused permitted)
  | _ => none

/-- Tactics declare lemmas of their own, which the judge does not have. An axiom stays, and is unknown there. -/
partial def inlined (before after : Environment) (term : Expr) : Expr :=
  term.replace fun
    | .const name levels => do
      guard !(before.contains name)
      let info ← after.find? name
      let value ← info.value? (allowOpaque := true)
      return inlined before after (value.instantiateLevelParams info.levelParams levels)
    | _ => none

def nameJson : Name → Json
  | .anonymous => .null
  | .str parent part => .arr #[nameJson parent, part]
  | .num parent part => .arr #[nameJson parent, part]

def levelJson : Level → Json
  | .succ a => .arr #["succ", levelJson a]
  | .max a b => .arr #["max", levelJson a, levelJson b]
  | .imax a b => .arr #["imax", levelJson a, levelJson b]
  | .param name => .arr #["param", nameJson name]
  | _ => .null

/-- Each different subterm is one row, which names its parts by their rows. -/
partial def row (term : Expr) : StateT (ExprStructMap Nat × Array Json) IO Json := do
  if let some (index : Nat) := (← get).1[ExprStructEq.mk term]? then return index
  let cells : Array Json ← match term with
    | .mdata _ inner => return ← row inner
    | .bvar index => pure #["variable", index]
    | .sort level => pure #["sort", levelJson level]
    | .const name levels => pure #["constant", nameJson name, toJson (levels.map levelJson)]
    | .app function argument => pure #["apply", ← row function, ← row argument]
    | .lam _ type body _ => pure #["fun", ← row type, ← row body]
    | .forallE _ type body _ => pure #["forall", ← row type, ← row body]
    | .letE _ type value body _ => pure #["let", ← row type, ← row value, ← row body]
    | .lit (.natVal number) => pure #["number", toString number]
    | .lit (.strVal text) => pure #["text", text]
    | .proj name index value => pure #["field", nameJson name, index, ← row value]
    | _ => throw (.userError "the proof has a hole that no goal stands for")
  modifyGet fun (indices, rows) =>
    let index := rows.size
    (index, indices.insert term index, rows.push (.arr cells))

def runTactics (statement : Statement) (tactics : Array Syntax) : TermElabM Json := do
  let proof ← Meta.mkFreshExprSyntheticOpaqueMVar statement.info.type
  let (_, goal) ← proof.mvarId!.introNP statement.info.value.getNumHeadLambdas
  let goals ← Term.withDeclName `_proof <| Term.withLevelNames statement.info.levelParams <|
    Term.withoutErrToSorry <| Tactic.run goal <| Tactic.withoutRecover <| tactics.forM Tactic.evalTactic
  firstError (← Core.getMessageLog)
  if goals.isEmpty then
    let term := inlined statement.state.env (← getEnv) (← instantiateMVars proof)
    return Json.mkObj [("proof", .arr (← (row term).run ({}, #[])).2.2)]
  return Json.mkObj [("goals", toJson (← goals.mapM fun goal => return (← Meta.ppGoal goal).pretty))]

def main : IO Unit := serve fun statement request => do
  let env := statement.state.env
  let isTactic kind := (Parser.getParserCategory? env `tactic).any (·.kinds.contains kind)
  let barred := barredWord isTactic (← field _ request "refused") (← field _ request "permitted")
  let tactics ← (← field (Array String) request "tactics").mapM fun text => do
    let tactic ← IO.ofExcept (parseTactics env text)
    if let some word := barred tactic then throw (.userError s!"{word} is not permitted here")
    return tactic
  let context : Command.Context := { fileName := "tactic", fileMap := default, snap? := none, cancelTk? := none }
  match ← ((Command.liftTermElabM (runTactics statement tactics) context).run' statement.state).toBaseIO with
  | .ok reply => return reply
  | .error error =>
    throw (.userError (← error.toMessageData.toString))
