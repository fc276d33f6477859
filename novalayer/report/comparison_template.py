"""The page of a comparison."""

COMPARISON = """{% extends "base" %}{% set seeds = summary.schedule.seeds %}
{% set splits = summary.schedule.splits %}
{% block top %}{% macro figures(table) %}<div class="scroll"><table class="figures">
<tr>{% for title in table.header %}<th>{{ title }}</th>{% endfor %}</tr>
{% for row in table.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table></div>
<p>{{ table.note }}</p>{% endmacro %}
<h1>Comparison{% if settings.get("task") %} on your own task
{%- elif "dataset" in settings %} on {{ settings.dataset.rpartition("/")[2] }}{% endif %}</h1>
<p>{{ name }}: {% if "clients" in settings %}{{ settings.clients }} clients, {% endif %}
{%- if "rounds" in settings %}{{ settings.rounds }} rounds, {% endif %}
{%- if settings.get("model") %}the model {{ settings.model.rpartition("/")[2] }}, {% endif -%}
seed{{ "s" if seeds | length > 1 }} {{ seeds | join(", ") }}
{%- if summary.schedule.folds %}, each with {{ summary.schedule.folds }} folds{% endif %}.
Within a seed, the algorithms get the same split, starting weights, selection and faults.
{% for algorithm, method in methods.items() %}<b>{{ algorithm }}</b> {{ method }}.
{% endfor %}</p>
{% if meaning %}<p class="goal">{{ goal }}</p>{% endif %}
{% if leader %}{% set metric = summary.metric %}{% set score = leader.score(metric) %}
<div class="tiles"><div><b>{{ metric.text(score.mean) }}</b>{{ metric.label }} of
{{ leader.cell.label }}{{ ", the best federated line" if summary.lines | length > 1
and leader.cell.algorithm not in ("local", "pooled") }}
<small>{% if score.margin is none %}One run gives no interval.
{% elif not score.margin %}All {{ score.count }} runs score alike.{% else %}95% interval
{{ metric.text(score.mean - score.margin) }} to {{ metric.text([score.mean + score.margin, 1] | min
if metric.is_percentage or metric.is_up_to_one else score.mean + score.margin) }},
over {{ score.count }} runs.{% endif %} {{ meaning }}</small></div></div>{% endif %}
<p class="goal" style="margin-top: .8rem"><b>{{ findings.verdict.sentence }}</b></p>
{% if gains %}<p class="goal">{{ gains }}</p>{% endif %}
{% for caveat in findings.caveats %}<div class="notice"><p>{{ caveat }}</p></div>{% endfor %}
{% if summary.problems %}<div class="notice"><p><b>These runs do not count in the table.</b></p>
{% for run, problem in summary.problems.items() %}<p>{{ run }}: {{ problem }}</p>{% endfor %}
</div>{% endif %}
{{ figures(findings.table) }}
{% if sites %}<h2>At each client</h2>{% endif %}
{% for table in sites %}{{ figures(table) }}{% endfor %}
{% if findings.tuning %}<h2>Tuning</h2>{{ figures(findings.tuning) }}{% endif %}
{% endblock %}

{% block bottom %}<h2>Runs</h2>
<p>Each run's {{ summary.metric.label }} links to its own report, with its clients,
faults and settings.</p>
<div class="scroll"><table class="figures">
<tr><th>Algorithm</th>
{% for split in splits %}<th>{{ split.label | capitalize }}</th>{% endfor %}</tr>
{% for line in summary.lines %}<tr><td>{{ line.cell.label }}</td>{% for split in splits %}
<td>{% if split in line.figures %}
<a href="runs/{{ line.cell.name_in(split) | urlencode }}/report.html">
{{ summary.metric.text(summary.metric.of(line.runs[split])) }}</a>{% endif %}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endblock %}
"""
