"""The page of a run's report."""

RUN = """{% extends "base" %}{% set settings = run.settings %}{% set rows = run.metrics %}
{% macro cell(metric, value) -%}
<td{{ ' class="undefined"' | safe if value is none }}>{{ metric.text(value) }}</td>
{%- endmacro %}

{% macro told(metric, entry, kind) -%}
{% if metric.is_told(entry, kind) %}{{ cell(metric, metric.at(entry, kind)) }}
{%- else %}<td></td>{% endif %}
{%- endmacro %}

{% block top %}
{% set algorithm = settings.get("algorithm", "flayer").rpartition(":")[2] %}
<h1>{{ algorithm }} on {{ "your own task" if settings.get("task")
   else settings.get("dataset", "the sites' data").rpartition("/")[2] }}</h1>
{% if worse_than_chance %}<div class="notice"><p><b>{{ worse_than_chance }}</b></p></div>{% endif %}
<p>{{ name }}: {{ run.clients | length }} clients, {{ rows | length }} of
{{ settings.get("rounds", "?") }} rounds
{%- if settings.get("model") %}, the model {{ settings.model.rpartition("/")[2] }}{% endif %}.
<b>{{ algorithm }}</b> {{ method }}.
{% if run.stopped_early %}It stopped early, as the validation loss no longer fell.{% endif %}
{% if run.kept %}The models of round {{ run.kept_round }} had the lowest validation loss. They
were kept, and scored once on the test samples.{% endif %}
{% if is_pooled %}All training samples were brought together at the first client, to show what
sharing the data would give.{% endif %}
{% if "local-seconds" in settings %}It trains by the clock, so it is not repeatable.{% endif %}</p>
<p class="goal">{{ goal }}</p>
{% if invented %}<p>{{ invented }}</p>{% endif %}
{% if privacy %}<p>{{ privacy }}</p>{% endif %}

<div class="tiles">
{% for metric in leading %}{% for kind in kinds | reverse if metric.at(scored, kind) is not none %}
<div><b>{{ metric.text(metric.at(scored, kind)) }}</b>
{{ kind }} {{ "validation" if held_out == "validation" }} {{ metric.label }}
{% if interval(metric, kind) %}<small>{{ interval(metric, kind) }}</small>{% endif %}
{% if metric.is_within_clients and kinds != ["global"] %}
{% set within = scored.get("global_within_clients", {}).get(metric.name) %}
<small>{{ "within clients" if kind == "personal" else "over all samples" }}</small>
{% if kind == "global" and within is not none %}
<small>{{ metric.text(within) }} within clients</small>{% endif %}{% endif %}
{% if untrained and kind == "personal" %}<small>at the clients that trained</small>{% endif %}
{% if baseline(metric, kind) is not none %}
<small>baseline {{ metric.text(baseline(metric, kind)) }}</small>{% endif %}</div>
{% endfor %}{% endfor %}
{% if run.epsilon is not none %}<div><b>{{ "{:.2f}".format(run.epsilon) }}</b>ε spent
<small>at δ = {{ "{:g}".format(settings["dp-delta"]) }}</small></div>{% endif %}
{% if not is_pooled %}
<div><b>{{ rows | sum(attribute="bytes_up") | filesizeformat }}</b>sent by clients
{% if upload_share %}<small>{{ "{:.0%}".format(upload_share) }} of the model's entries</small>
{% endif %}</div>
<div><b>{{ rows | sum(attribute="bytes_down") | filesizeformat }}</b>sent to clients</div>
{% endif %}<div><b>{{ duration }}</b>for all rounds</div>
</div>

{% if scored %}{% if against_alone %}<p class="goal">{{ against_alone }}</p>
{% elif is_compared %}<p>The comparison's own report sets this run beside the others.</p>
{% elif algorithm != "local" and not settings.get("secure-scores") %}
<p>One run cannot show who gained against training alone
{{- ", or an interval for its " ~ leading[0].label if not interval(leading[0], "personal") }}.
{% if settings.get("expected-sites") %}Submit the same job with <code>--algorithm local</code>, and
then run <code>novalayer report DIR --alone LOCAL-DIR</code>.
{% else %}For that, run <code>novalayer compare DIR/config.toml --algorithms
{{ settings.get("algorithm", "flayer") }},local --lr auto</code>.{% endif %}</p>
{% endif %}{% endif %}

{% set warnings = findings | selectattr("level", "eq", "warning") | list %}
{% if shortfalls or warnings %}<div class="notice">
{% for shortfall in shortfalls %}<p>{{ shortfall }}</p>{% endfor %}
{% if warnings %}<p>Read the <a href="#checks">{{ warnings | length }}
warning{{ "s" if warnings | length > 1 }} about the data</a> before you trust these scores.</p>
{% endif %}</div>{% endif %}

{% if not run.finished or skipped or dropped or scored.get("not_evaluated")
   or scored.get("metrics_missing") %}
<div class="notice">
{% if not run.finished %}<p><b>This run is not finished.</b></p>{% endif %}
{% if scored.get("metrics_missing") %}
<p><b>Some metrics are missing:</b> {{ scored.metrics_missing }}.</p>{% endif %}
{% if skipped %}<p><b>Rounds skipped: {{ skipped }}.</b></p>{% endif %}
{% if scored and scored.not_evaluated %}<p><b>Missing from the last scores:</b>
{{ named(scored.not_evaluated) | list_few }}.</p>{% endif %}
{% for reason, count, clients in dropped[:20] %}
<p><b>Dropped {{ count }}&times;:</b> {{ reason }} (client {{ named(clients) | list_few }}).</p>
{% endfor %}</div>{% endif %}

{% if scored and scored.evaluated %}<h2>How well it predicts</h2>
<p>After round {{ scored.round }}, on {{ "{:,}".format(scored_count()) }} {{ held_out }} samples,
which were held out of training.
{% if "global" in kinds %}The global model is the one that all clients share.{% endif %}
{% if "personal" in kinds %}A personal model is one client's own, and is scored on that client's
samples.{% endif %}
{% if baseline_rules %}A baseline ignores the inputs.{% endif %}
{% for kind, rule in baseline_rules.items() %}
For the {{ model_names[kind] | lower }}, it is the score of {{ rule }}.{% endfor %}
{% if untrained %}{{ "{:,}".format(untrained.clients | length) }} of the clients never trained a
personal model. Those {{ "{:,}".format(untrained.test_samples) }} samples are in the column
Untrained.{% endif %}</p>
<table class="meanings"><tr><th>Metric</th>
{% for kind in kinds %}<th class="number">{{ model_names[kind] }}</th>
{% if kind in baseline_rules %}<th class="number baseline">Baseline</th>{% endif %}{% endfor %}
{% if untrained %}<th class="number">Untrained</th>{% endif %}<th>What it means</th></tr>
{% for metric in metrics %}<tr><td>{{ metric.title }}</td>
{% for kind in kinds %}<td class="number">{{ metric.text(metric.at(scored, kind)) }}
{% set within = scored.get("global_within_clients", {}).get(metric.name) %}
{% set count = scored.get(kind ~ "_counts", {}).get(metric.name) %}
{% if kind == "global" and "personal" in kinds and within is not none %}
<small>{{ metric.text(within) }} within clients</small>{% endif %}
{% if count is not none %}<small>over {{ "{:,}".format(count) }} samples</small>{% endif %}</td>
{% if kind in baseline_rules %}
<td class="number baseline">{{ metric.text(baseline(metric, kind)) }}</td>{% endif %}{% endfor %}
{% if untrained %}<td class="number">{{ metric.text(metric.of_untrained(run)) }}</td>{% endif %}
<td>{{ meaning(metric) }}</td></tr>
{% endfor %}</table>
{% for note in notes if note %}<p>{{ note }}</p>{% endfor %}

{% if client_metrics %}{% set has_baseline = run.baseline and run.baseline.clients %}
{% set apart = dict.fromkeys(untrained.get("clients", ())) %}
<details{{ " open" if scored.evaluated | length <= 20 }}><summary>At each client</summary>
<p>A score from few samples is uncertain. One that the client's samples cannot give, for example
because they lack a class or an event, is not defined, and is left out of the mean.
{% if has_baseline %}The baseline here is the best constant for that client.{% endif %}
{% if settings.get("expected-sites") %}A blank is a score that the site keeps to itself.{% endif %}
</p><div class="scroll"><table class="figures clients"><thead>
<tr><th rowspan="2">Client</th><th colspan="2" class="pair">Samples</th>
{% if has_baseline %}<th>Baseline</th>{% endif %}
{% for metric in client_metrics %}<th colspan="{{ kinds | length }}"
{{- ' class="pair"' | safe if kinds | length > 1 }}>{{ metric.title }}</th>{% endfor %}</tr>
<tr><th style="text-align: right"><small>training</small></th><th><small>held out</small></th>
{% if has_baseline %}<th><small>{{ metrics[0].label }}</small></th>{% endif %}
{% for metric in client_metrics %}{% for kind in kinds %}<th><small>{{ kind }}</small></th>
{% endfor %}{% endfor %}</tr></thead>
{% for client in scored.evaluated %}{% set own = scored.clients.get(client, {}) %}
{% set constant = baseline_at(metrics[0], client) %}
<tr><td>{{ run.names[client] }}{{ " (untrained)" if client in apart }}</td>
<td>{{ run.clients[client].samples }}</td><td>{{ own.get("test_samples") or "" }}</td>
{%- if has_baseline %}<td>{{ metrics[0].text(constant) if constant is not none }}</td>{% endif %}
{%- for metric in client_metrics %}{% for kind in kinds %}{{ told(metric, own, kind) }}
{%- endfor %}{% endfor %}</tr>{% endfor %}
<tfoot><tr><td colspan="{{ 4 if has_baseline else 3 }}">Mean over clients</td>
{%- for metric in client_metrics %}{% for kind in kinds %}
{{- cell(metric, client_mean(metric, kind)) }}
{%- endfor %}{% endfor %}</tr></tfoot></table></div></details>
{% else %}<p>The clients keep their own scores to themselves.</p>{% endif %}{% endif %}

{% if findings or columns %}<h2 id="checks">Data checks</h2>
<p>Made before training, from each site's summary of its rows.
{{- " They found nothing to warn of." if not warnings }}</p>
<ul class="findings">{% for finding in findings %}
<li class="{{ finding.level }}">{{ finding.text }}</li>{% endfor %}</ul>
{% if columns %}<details><summary>Each column at each site</summary>
<p>The training rows' mean ± standard deviation or their categories, and the share that is missing.
</p><div class="scroll"><table class="clients"><tr><th>Column</th>
{% for site in columns.values() | first %}
<th>{{ run.names.get(site, site.rpartition("/")[2]) }}</th>{% endfor %}</tr>
{% for column, cells in columns.items() %}<tr><td>{{ column }}</td>
{% for own in cells.values() %}<td>{{ own.content }}
{%- if own.missing is none %}<b>absent</b>{% elif own.missing %}
<small>{{ percent(own.missing) }} missing</small>{% endif %}</td>{% endfor %}</tr>
{% endfor %}</table></div></details>{% endif %}{% endif %}
{% endblock %}

{% block bottom %}
{% if has_classes and not run.clients.values() | selectattr("label_counts") | list %}
<p>No client has shared its label counts.</p>{% endif %}

{% if rows %}<details><summary>Every round</summary><div class="scroll"><table>
<tr><th>Round</th><th>Aggregated</th><th>Dropped</th></tr>
{% for row in rows %}<tr><td>{{ row.round }}</td>
<td>{% if row.skipped %}Skipped: {{ row.skipped }}
{%- elif row.aggregated | length == run.clients | length %}everyone
{%- else %}{{ named(row.aggregated) | join(", ") }}{% endif %}</td>
<td>{% for reason, clients in by_reason(row.dropped).items() %}
<div>{{ named(clients) | join(", ") }}: {{ reason }}</div>{% endfor %}</td></tr>
{% endfor %}</table></div></details>{% endif %}
{% endblock %}

{% block versions %}<p>{% for package, version in versions.items() %}{{ package }} {{ version }}
{{- ", " if not loop.last }}{% endfor %}</p>{% endblock %}
"""
