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
<p>{{ name }}: seed{{ "s" if seeds | length > 1 }} {{ seeds | join(", ") }}
{%- if summary.schedule.folds %}, each with {{ summary.schedule.folds }} folds{% endif %}.
Within a seed, the algorithms get the same split, starting weights, selection and faults.</p>
{% if meaning %}<p class="goal">{{ goal }}</p>
<p><b>{{ summary.metric.title }}.</b> {{ meaning }}</p>{% endif %}
<p class="goal"><b>{{ findings.verdict.sentence }}</b></p>
{% for caveat in findings.caveats %}<div class="notice"><p>{{ caveat }}</p></div>{% endfor %}
{% if summary.problems %}<div class="notice"><p><b>These runs do not count in the table.</b></p>
{% for run, problem in summary.problems.items() %}<p>{{ run }}: {{ problem }}</p>{% endfor %}
</div>{% endif %}
{{ figures(findings.table) }}
{% if sites %}<h2>At each client</h2>{% endif %}
{% for table in sites %}{{ figures(table) }}{% endfor %}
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
