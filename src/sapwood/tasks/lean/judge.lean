/- Has the kernel check a proof term against the task's own statement. No tactic of the model's runs here. -/

def standardAxioms : List Name := [``propext, ``Classical.choice, ``Quot.sound]

partial def readName : Json → Except String Name
  | .arr #[parent, .str part] => return .str (← readName parent) part
  | .arr #[parent, part] => return .num (← readName parent) (← part.getNat?)
  | _ => return .anonymous

partial def readLevel (json : Json) : Except String Level := do
  let part := json.getArrVal?
  match (part 0).bind (·.getStr?) with
  | .ok "succ" => return .succ (← readLevel (← part 1))
  | .ok "max" => return .max (← readLevel (← part 1)) (← readLevel (← part 2))
  | .ok "imax" => return .imax (← readLevel (← part 1)) (← readLevel (← part 2))
  | .ok "param" => return .param (← readName (← part 1))
  | _ => return .zero

def readRow (earlier : Array Expr) (row : Json) : Except String Expr := do
  let cell := row.getArrVal?
  let term (index : Nat) : Except String Expr := do
    (earlier[← (← cell index).getNat?]?).elim (throw "a row names a later one") pure
  match ← (← cell 0).getStr? with
  | "variable" => return .bvar (← (← cell 1).getNat?)
  | "sort" => return .sort (← readLevel (← cell 1))
  | "constant" => return .const (← readName (← cell 1)) (← (← (← cell 2).getArr?).toList.mapM readLevel)
  | "apply" => return .app (← term 1) (← term 2)
  | "fun" => return .lam `x (← term 1) (← term 2) .default
  | "forall" => return .forallE `x (← term 1) (← term 2) .default
  | "let" => return .letE `x (← term 1) (← term 2) (← term 3) false
  | "number" => (← (← cell 1).getStr?).toNat?.elim (throw "that is no number") (pure ∘ mkRawNatLit)
  | "text" => return mkStrLit (← (← cell 1).getStr?)
  | "field" => return .proj (← readName (← cell 1)) (← (← cell 2).getNat?) (← term 3)
  | kind => throw s!"there is no term of the kind {kind}"

def main : IO Unit := serve fun { state, info } request => do
  let rows ← field (Array Json) request "proof"
  let terms ← IO.ofExcept <| rows.foldlM (fun earlier row => earlier.push <$> readRow earlier row) #[]
  let some value := terms.back? | throw (.userError "there is no proof")
  -- Axioms come first, as with one of them the kernel would run compiled code.
  for name in value.getUsedConstants do
    unless state.env.contains name do throw (.userError s!"the proof rests on the new axiom {name}")
    let (axioms, _) ← (collectAxioms name : CoreM _).toIO { fileName := "", fileMap := default } { env := state.env }
    if let some other := axioms.find? (!standardAxioms.contains ·) then
      throw (.userError s!"the proof rests on the axiom {other}")
  let proved := Declaration.thmDecl { info with name := `_proved, value, all := [`_proved] }
  if state.env.toKernelEnv.addDecl {} proved matches .error _ then
    throw (.userError "the kernel finds that this is no proof of the theorem")
  return Json.mkObj [("proved", true)]
