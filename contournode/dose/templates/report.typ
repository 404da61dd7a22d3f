#let report = json(bytes(sys.inputs.report))
#let checks = report.check_text
#let title = if checks == none { "Dose report" } else { "Plan check" }
#let quiet = rgb("#4a525d")
#let fills = (variation: rgb("#fff0c2"), unknown: rgb("#e3e6ea"), failed: rgb("#f6c3bf"))

#set document(title: title)
#set text(font: "FiraGO", size: 8pt)
#set par(spacing: 0.8em, leading: 0.5em)
// The margins leave room to print it on US Letter too.
#set page(paper: "a4", margin: (x: 16mm, top: 14mm, bottom: 22mm), footer: context text(size: 7pt, fill: quiet, grid(
  columns: (1fr, auto), column-gutter: 1em,
  [#box(report.facts.first().last()) #h(1em) #report.facts.last().last()], counter(page).display("1 / 1", both: true),
)))
#show heading: set text(size: 10pt)
#show heading: set block(above: 1.2em, below: 0.6em)

#let notes(lines) = text(size: 7pt, fill: quiet, lines.filter(line => line not in report.cautions).join(linebreak()))

#let listing(part, words: (0,), columns: none) = {
  let verdicts = part.at("verdicts", default: none)
  table(
    columns: if columns == none { (auto,) + (1fr,) * (part.headings.len() - 1) } else { columns },
    inset: (x: 4pt, y: 2.3pt),
    stroke: (_, y) => (bottom: if y == 0 { 0.6pt } else { 0.3pt + luma(205) }),
    align: (x, _) => if x in words { left } else { right },
    fill: (_, y) => if verdicts != none and y > 0 { fills.at(verdicts.at(y - 1), default: none) },
    table.header(..part.headings.map(strong)),
    ..part.rows.flatten(),
  )
  notes(part.notes)
}

#text(size: 15pt, strong(title))

#grid(columns: (auto, 1fr), column-gutter: 1.4em, row-gutter: 0.55em,
  ..report.facts.map(((name, value)) => (text(fill: quiet, name), value)).flatten())

#let cautions = report.font_cautions + report.cautions + if checks == none { () } else { checks.warnings }
#if cautions != () {
  block(width: 100%, fill: rgb("#fff6dd"), stroke: (left: 2pt + rgb("#d99a00")), inset: 5pt, cautions.join(linebreak()))
}

#if checks != none {
  heading[Protocol #checks.protocol: #checks.summary]
  listing(checks, words: (0, 1, 5, 6, 7), columns: (auto,) * 6 + (1fr, auto))
  if checks.sources != () { par(notes(("Sources: " + checks.sources.join(". ") + ".",))) }
}

#if report.target_text != none {
  heading[Targets]
  listing(report.target_text)
}

#block(breakable: false, width: 100%, above: 1.5em, {
  heading[Dose-volume histograms]
  align(center, image(bytes(sys.inputs.plot), format: "svg", width: 88%, alt: "Dose-volume histograms"))
  par(leading: 0.7em, for curve in report.curves.lines.filter(curve => curve.is_shown) {
    let stroke = (paint: rgb(curve.color), thickness: 2pt, dash: if curve.is_partial { "dashed" } else { "solid" })
    box[#box(baseline: -2.5pt, line(length: 13pt, stroke: stroke)) #curve.name#if curve.is_partial { "*" }#h(1.1em)] + " "
  })
})

#if report.risk_text != none {
  heading[Published risk models]
  listing(report.risk_text, words: (0, 1, 2, 3), columns: (auto, 1fr, auto, auto))
}

#if checks == none {
  heading[Every structure]
  // Wide tables are set in parts, each with the structures' names.
  let part = report.text
  let chunks = range(1, part.headings.len()).chunks(9)
  for chunk in chunks {
    let taken(row) = (0, ..chunk).map(at => row.at(at))
    let own = if chunk == chunks.last() { part.notes } else { () }
    text(size: 7pt, listing((headings: taken(part.headings), rows: part.rows.map(taken), notes: own)))
  }
}

#block(breakable: false, above: 3.6em, {
  grid(columns: (1fr,) * 3, column-gutter: 2em, stroke: (top: 0.5pt), inset: (top: 3pt), "Checked by", "Signature", "Date")
  notes(("This report does not replace the planning system's own figures.",))
})
