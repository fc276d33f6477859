"""The page of a comparison."""

COMPARISON = """{% extends "base" %}{% set seeds = summary.schedule.seeds %}
{% block top %}
<h1>Comparison{% if settings.get("task") %} on your own task
{%- elif "dataset" in settings %} on {{ settings.dataset.rpartition("/")[2] }}{% endif %}</h1>
<p>{{ name }}: seed{{ "s" if seeds | length > 1 }} {{ seeds | join(", ") }}. Within a seed, the
algorithms get the same split, starting weights, selection and faults.</p>
{% if meaning %}<p class="goal">{{ goal }}</p>
<p><b>{{ summary.metric.title }}.</b> {{ meaning }}</p>{% endif %}
{% if summary.problems %}<div class="notice"><p><b>These runs do not count in the table.</b></p>
{% for run, problem in summary.problems.items() %}<p>{{ run }}: {{ problem }}</p>{% endfor %}
</div>{% endif %}
<div class="scroll"><table class="figures">
<tr>{% for title in table.header %}<th>{{ title }}</th>{% endfor %}</tr>
{% for row in table.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table></div>
<p>{{ table.note }}</p>
{% endblock %}

{% block bottom %}<h2>Runs</h2>
<p>Each run's {{ summary.metric.label }} links to its own report, with its clients,
faults and settings.</p>
<div class="scroll"><table class="figures">
<tr><th>Algorithm</th>{% for seed in seeds %}<th>Seed {{ seed }}</th>{% endfor %}</tr>
{% for line in summary.lines %}<tr><td>{{ line.cell.label }}</td>{% for seed in seeds %}
<td>{% if seed in line.figures %}
<a href="runs/{{ line.cell.run_name(seed) | urlencode }}/report.html">
{{ summary.metric.text(summary.metric.of(line.runs[seed])) }}</a>{% endif %}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endblock %}
"""
