apiVersion: v2
name: baton
description: What an upgrade reads of the chart's first release
version: 0.1.0
