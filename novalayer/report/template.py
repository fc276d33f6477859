"""The report's page. It is a module because a Flower bundle takes no .html files."""

PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ name }} · novalayer</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1e21; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h2 { font-size: 1.15rem; margin: 2rem 0 .2rem; }
p { color: #555; margin: .2rem 0 .6rem; }
svg { width: 100%; height: auto; }
.tiles { display: flex; flex-wrap: wrap; gap: .75rem; margin-top: 1.2rem; }
.tiles div { flex: 1 1 8rem; background: #f3f5f7; border-radius: 6px; padding: .6rem .9rem; }
.tiles b { display: block; font-size: 1.5rem; }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 0 2rem; }
.settings { columns: 17rem; font: 13px/1.7 ui-monospace, monospace; overflow-wrap: anywhere; }
td { padding: .1rem 1rem .1rem 0; vertical-align: top; }
.scroll { max-height: 28rem; overflow: auto; }
.figures { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
.figures td, .figures th { text-align: right; padding: .15rem .8rem; }
.figures tr > :first-child { text-align: left; }
.figures tr:nth-child(even) { background: #f3f5f7; }
.figures th { position: sticky; top: 0; background: #fff; }
</style>
</head>
<body>
<h1>{{ settings.get("algorithm", "flayer").rpartition(":")[2] }} on
{{ settings.get("dataset", "the sites' data").rpartition("/")[2] }}</h1>
<p>{{ name }}: {{ info.clients | length }} clients, {{ rows | length }} of
{{ settings.get("rounds", "?") }} rounds{% if skipped %}, {{ skipped }} of them skipped{% endif %}.
{% if rows | length != settings.get("rounds") %}<b>This run is not finished.</b>{% endif %}
{% if "local-seconds" in settings %}It trains by the clock, so it is not repeatable.{% endif %}</p>

<div class="tiles">
{% for kind in ("personal", "global") if scored and scored[kind ~ "_accuracy"] is not none %}
<div><b>{{ "%.1f%%" | format(100 * scored[kind ~ "_accuracy"]) }}</b>
{{ kind }} accuracy, round {{ scored.round }}</div>
{% endfor %}
<div><b>{{ rows | sum(attribute="bytes_up") | filesizeformat }}</b>sent by clients</div>
<div><b>{{ rows | sum(attribute="bytes_down") | filesizeformat }}</b>sent to clients</div>
<div><b>{{ duration }}</b>for all rounds</div>
</div>

<div class="pair">
{% if figures.accuracy %}<section><h2>Accuracy</h2>
<p>Over all of the clients' held-out samples.</p>{{ figures.accuracy | safe }}</section>{% endif %}
{% if figures.loss %}<section><h2>Loss</h2>
<p>On the held-out samples, and during training.</p>{{ figures.loss | safe }}</section>{% endif %}
</div>

<h2>Label distribution</h2>
{% if figures.labels %}
<p>Each client's training samples, and how they divide among the classes.
{% if info.samples_moved %}{{ info.samples_moved }} samples were moved to the smallest clients,
because no Dirichlet draw gave them enough.{% endif %}</p>{{ figures.labels | safe }}
{% else %}<p>No client has shared its label counts.</p>{% endif %}

{% if scored %}<h2>Clients</h2>
<p>After round {{ scored.round }}, on each client's own held-out samples.</p>
<div class="scroll"><table class="figures">
<tr><th>Client</th><th>Training samples</th><th>Held out</th><th>Global accuracy</th>
<th>Personal accuracy</th></tr>
{% for client in scored.evaluated %}{% set own = scored.clients[client] %}<tr><td>{{ client }}</td>
<td>{{ info.clients[client].samples }}</td><td>{{ own.test_samples }}</td>
{% for value in (own.global_accuracy, own.personal_accuracy) %}
<td>{{ "" if value is none else "%.2f%%" | format(100 * value) }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}

{% if dropped %}<h2>Dropped clients</h2>
<table>{% for reason, count in dropped %}<tr><td>{{ count }}&times;</td><td>{{ reason }}</td></tr>
{% endfor %}</table>{% endif %}

<h2>Settings</h2>
<div class="settings">{% for key, value in settings.items() if value != "" %}
<div>{{ key }} = {{ value }}</div>{% endfor %}</div>
<p>{% for package, version in info.versions.items() %}{{ package }} {{ version }}
{{- ", " if not loop.last }}{% endfor %}</p>
</body>
</html>
"""
